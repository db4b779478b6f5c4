backend: alloclab.allocators.rmm_pool.RmmPool
initial_fraction: 1.0  # of the cap; below 1 the pool grows on demand
