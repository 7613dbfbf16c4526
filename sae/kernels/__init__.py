"""The array operations of training and inference.

`backend` lists the operations and chooses an implementation. `reference` defines each one in plain PyTorch; `cpu`
(Numba) and `gpu` (Triton) compute the same results faster.

Shapes in this package use `rows` for the batch size, `width` for the dimension of an input or output vector, `latents`
for the number of latents, and `nnz` for the number of entries in a `Codes`. Encoder and decoder weights are both
`[latents, width]`.
"""
