kind: cuda
