# @package _global_
# Which card runs 32k, 64k and 128k tokens, with KV on the card and offloaded.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      runtime: gpu_only,layerwise
      tokens: 32768,65536,131000
      device: rtx3090,rtx4090,a100_40gb,a100_80gb,h100_80gb
