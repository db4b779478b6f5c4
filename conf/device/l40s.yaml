kind: virtual
name: l40s
memory: 44.39GiB  # as CUDA reports it
context: 510MiB  # an estimate
capability: "8.9"
sms: 142
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 96MiB  # an estimate
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 362
float_tflops: 91.6
memory_gb_s: 864
link_gb_s: 31.5
# The share of each that kernels sustain, in the benchmarks that docs/design/timing.md lists.
half_share: 0.56  # 202 of 362
float_share: 0.51  # 46.9 of 91.6
memory_share: 0.85  # 738 of 864
attention_share: 0.6  # an estimate
cudnn_attention_share: 0.6  # an estimate
link_share: 0.79  # 25 of 31.5, on PCIe 4
# The machine that it usually stands in.
count: null
peer_gb_s: 7  # PCIe 4, where machines gave 1.5 to 20
peer_access: true
network_gb_s: 1.5  # 100 Gb/s for eight cards
operator_us: 20
price: null
