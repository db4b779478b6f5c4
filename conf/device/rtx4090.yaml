kind: virtual
name: rtx4090
memory: 23.52GiB  # as CUDA reports it
context: 460MiB  # an estimate
capability: "8.9"
sms: 128
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 72MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 165.2
float_tflops: 82.6
memory_gb_s: 1008
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 1  # 165 of 165.2
float_share: 0.66  # 54.7 of 82.6
memory_share: 0.9  # 912 of 1008
attention_share: 0.92  # 151.2 of 165.2
cudnn_attention_share: 0.92  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: false
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null
