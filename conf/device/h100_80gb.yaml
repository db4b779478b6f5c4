kind: virtual
name: h100_80gb
memory: 79.10GiB  # as CUDA reports it
context: 620MiB  # an estimate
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
