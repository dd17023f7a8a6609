"""Attention: the two public functions, their operators, and the calls that those prepare."""
