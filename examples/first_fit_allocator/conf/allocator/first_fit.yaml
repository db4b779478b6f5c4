backend: first_fit.FirstFit
alignment: 256
