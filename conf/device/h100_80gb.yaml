kind: virtual
name: h100_80gb
memory: 79.10GiB  # as CUDA reports it
context: 786MiB  # measured while training
capability: "9.0"
sms: 132
threads_per_sm: 2048
shared_memory_per_sm: 228KiB
l2_cache: 50MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 989
float_tflops: 67
memory_gb_s: 3350
link_gb_s: 63
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.74  # 725 of 989
float_share: 0.78  # 52.1 of 67
memory_share: 0.9  # 3064 of 3350
attention_share: 0.34  # 335 of 989
cudnn_attention_share: 0.63  # 616 of 989
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 351  # NVLink
peer_access: true
network_gb_s: 47  # 400 Gb/s a card
operator_us: 20
price: null
