"""A layer of experts: its routing, and its grouped products, forward and backward."""
