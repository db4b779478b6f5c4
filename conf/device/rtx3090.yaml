kind: virtual
name: rtx3090
memory: 23.57GiB  # as CUDA reports it
context: 371MiB  # worked out from an OOM message of a real card
capability: "8.6"
sms: 82
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 6MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 71
float_tflops: 35.6
memory_gb_s: 936
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 1  # 76.3 of 71
float_share: 0.69  # 24.5 of 35.6
memory_share: 0.89  # 831 of 936
attention_share: 0.92  # an estimate
cudnn_attention_share: 0.92  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: false
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null
