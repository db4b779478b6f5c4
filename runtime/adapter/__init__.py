"""Runs transformers' own layers over our KV cache, for the families that the runtime does not write out."""
