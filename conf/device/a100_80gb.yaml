kind: virtual
name: a100_80gb
memory: 79.15GiB  # as CUDA reports it
context: 500MiB  # an estimate
capability: "8.0"
sms: 108
threads_per_sm: 2048
shared_memory_per_sm: 164KiB
l2_cache: 40MiB
# Published rates. Half precision is dense, with fp32 accumulation; the link is PCIe x16, one way.
half_tflops: 312
float_tflops: 19.5
memory_gb_s: 2039
link_gb_s: 31.5
