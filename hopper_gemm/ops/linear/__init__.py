"""`linear`, its operators, and the MLPs that are made of them."""
