"""The definitions of explained variance, for the training log and for evaluation.

Both functions take two sums over the rows, each [width]: `squared_errors` of `(x - x_hat)^2`, and `squared_deviations`
of `(x - mean(x))^2`. The result is a scalar tensor, which is not finite if the rows are all equal.
"""

import torch
from torch import Tensor

MIN_RELATIVE_VARIANCE = 0.01
"""A dimension with less than this fraction of the median variance is weighted as if it had that much."""


def compute_explained_variance(squared_errors: Tensor, squared_deviations: Tensor) -> Tensor:
    """Return `1 - sum(squared_errors) / sum(squared_deviations)`."""
    return 1 - squared_errors.sum() / squared_deviations.sum()


def compute_explained_variance_per_dimension(squared_errors: Tensor, squared_deviations: Tensor) -> Tensor:
    """Return the mean of the dimensions' explained variances, in which a massive dimension counts only once.

    Nearly constant dimensions count less, because a negligible error in one would otherwise dominate the mean.
    """
    median = squared_deviations.where(squared_deviations > 0, torch.nan).nanmedian()
    divisors = squared_deviations.clamp_min(MIN_RELATIVE_VARIANCE * median)
    return compute_explained_variance(squared_errors / divisors, squared_deviations / divisors)
