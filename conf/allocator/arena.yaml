backend: alloclab.allocators.arena.Arena
