"""How `convert` learns what a stock module computes: from its code, and from trial runs."""
