"""KV and weights in 8 or 4 bits: the formats, the rounding, and the Triton kernels with their references."""
