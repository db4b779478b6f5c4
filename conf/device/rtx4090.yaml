kind: virtual
name: rtx4090
memory: 23.52GiB  # as CUDA reports it
context: 460MiB  # an estimate
capability: "8.9"
sms: 128
threads_per_sm: 1536
shared_memory_per_sm: 100KiB
l2_cache: 72MiB
