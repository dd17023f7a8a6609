"""The engine: from a request, through a plan, to a prepared call."""
