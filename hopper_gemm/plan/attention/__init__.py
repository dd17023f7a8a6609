"""Attention: which keys a query sees, who takes which tile, and the sizes of the tiles."""
