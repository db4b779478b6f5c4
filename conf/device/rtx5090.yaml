kind: virtual
name: rtx5090
memory: 31.36GiB  # as CUDA reports it
context: 672MiB  # worked out from an OOM message of a real card
capability: "12.0"
sms: 170
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 96MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 209.5
float_tflops: 104.8
memory_gb_s: 1792
link_gb_s: 63
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 1  # 236 of 209.5
float_share: 0.66  # 69.2 of 104.8
memory_share: 0.9  # an estimate
attention_share: 0.89  # 186.7 of 209.5
cudnn_attention_share: 0.97  # 203.6 of 209.5
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 14  # PCIe 5, an estimate
peer_access: false
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null
