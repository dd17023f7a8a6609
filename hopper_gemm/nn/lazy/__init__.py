"""How a stock `forward` comes to run fused ops: its parts return values that wait for more."""
