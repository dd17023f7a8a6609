"""`linear`, and its operators."""
