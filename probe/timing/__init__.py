"""Tells the virtual GPU's clock how much work each operator is."""
