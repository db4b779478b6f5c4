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
