backend: alloclab.allocators.malloc_async.MallocAsync
