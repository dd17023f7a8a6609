"""What the row kernel is compiled for."""
