"""The choice of the fused update kernel for a weight matrix."""

from sae.kernels.cpu import fused_adam, fused_rowwise, quantized_weights
from sae.kernels.cpu.sorted_gradient import sort_gradient
from sae.kernels.optimizer import Adam, FactoredGradient, LearningRate, Optimizer, RowwiseRMSprop


def apply_factored_gradient(
    optimizer: Optimizer, gradient: FactoredGradient, lr: LearningRate, unit_norm: bool
) -> None:
    """Take one optimizer step without materializing the gradient. See `reference.apply_factored_gradient`."""
    quantized_weights.enable_caching(optimizer.weight)
    sorted_gradient = sort_gradient(gradient)
    if isinstance(optimizer, RowwiseRMSprop):
        fused_rowwise.update_matrix(optimizer, sorted_gradient, float(lr), unit_norm)
    else:
        assert isinstance(optimizer, Adam)
        fused_adam.update_matrix(optimizer, sorted_gradient, float(lr), unit_norm)
