kind: transformers
mode: chunked  # plain, chunked, or offloaded: chunked with the cache on the host
