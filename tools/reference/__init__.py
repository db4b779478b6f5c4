"""Writes the parts of docs/reference/ that come from the code. Run `python -m tools.reference` in the checkout."""
