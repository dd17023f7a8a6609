"""A folder for `PYTHONPATH`, whose `sitecustomize` Python imports as it starts."""
