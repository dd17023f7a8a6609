"""The compile cache, the launches, and what the card offers."""
