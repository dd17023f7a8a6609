"""The kernel that copies, transposes and splits matrices."""
