backend: alloclab.allocators.caching.Caching
# Options of PYTORCH_CUDA_ALLOC_CONF; null is PyTorch's default.
max_split_size_mb: null
max_non_split_rounding_mb: null
garbage_collection_threshold: null
roundup_power2_divisions: null
