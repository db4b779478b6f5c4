"""The Qwen-Image VAE in float16: `vae.py decode|encode HEIGHTxWIDTH ...`. It prints the peak of each size."""

import sys

import torch
from diffusers import AutoencoderKLQwenImage

with torch.device("meta"):
    vae = AutoencoderKLQwenImage().half()
vae.to_empty(device="cuda")

direction, *sizes = sys.argv[1:]
for size in sizes:
    height, width = map(int, size.split("x"))
    shape = (1, 16, 1, height // 8, width // 8) if direction == "decode" else (1, 3, 1, height, width)
    given = torch.randn(shape, device="cuda", dtype=torch.float16)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with torch.inference_mode():
        getattr(vae, direction)(given)
    print("figure", torch.cuda.max_memory_allocated() / 2**30)
    del given
