"""Triton kernels for CUDA. After the encoder matmul they read only the nonzeros. No float is added atomically."""

from sae.kernels.gpu.backend import TritonInferenceBackend, TritonTrainingBackend

__all__ = ["TritonInferenceBackend", "TritonTrainingBackend"]
