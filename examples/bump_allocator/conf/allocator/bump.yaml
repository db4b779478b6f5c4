backend: bump.Bump
alignment: 256
