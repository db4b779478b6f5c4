# @package _global_
# What rounded KV and weights gain at 32k, 64k and 128k tokens on an RTX 3090. All but exact are lossy.
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      device: rtx3090
      weight_format: exact,int8
      kv_format: exact,k8v8,k8v4,k4v4
      tokens: 32768,65536,131000
