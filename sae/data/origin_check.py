"""Checks of a dataset's origin against the origin of an SAE's training data."""

import warnings

import numpy as np

from sae.data.dataset import Activations
from sae.errors import UserError
from sae.lm.model_identity import format_model, is_same_model
from sae.lm.site_identity import may_be_same_site
from sae.origin import Origin, SiteOrigin, check_site_order

MODEL_TYPES_WITHOUT_VALUE_BIAS = ("gemma", "gemma2", "gemma3_text", "llama", "mistral", "qwen3")


def check_data_origin(training_origin: Origin, data_origin: Origin, data_name: str, allow_mismatch: bool) -> None:
    """Raise UserError if the data is known to be of another model or site than the SAE. Unknown fields pass.

    Other text is never a mismatch. Another tokenization of the same model and site gives a warning. With
    `allow_mismatch`, only the order of the sites is checked.
    """
    check_site_order(training_origin, data_origin)
    if allow_mismatch:
        return
    # The numbers of sites may differ: examples need no targets, and the caller reports any other difference.
    site_pairs = [
        *zip(training_origin.inputs, data_origin.inputs, strict=False),
        *zip(training_origin.targets, data_origin.targets, strict=False),
    ]
    for expected, actual in site_pairs:
        mismatch = _find_mismatch(expected, actual)
        if mismatch is not None:
            raise UserError(
                f"The SAE was trained on {mismatch[0]}, but {data_name} holds {mismatch[1]}.",
                "Pass activations that match the SAE, or allow these with --allow-mismatch (allow_mismatch=True).",
            )
    difference = _find_difference(*site_pairs[0])
    if difference is not None:
        warnings.warn(f"The SAE was trained on {difference[0]}, but {data_name} holds {difference[1]}.", stacklevel=1)


def inherit_origin(pretrained_origin: Origin, data_origin: Origin) -> Origin:
    """Return the origin of a fine-tuned SAE: that of the data, unless it adds nothing to the pretrained SAE's."""
    site_pairs = zip(pretrained_origin.sites, data_origin.sites, strict=False)
    is_consistent = all(_find_mismatch(expected, actual) is None for expected, actual in site_pairs)
    lacks_model = pretrained_origin.inputs[0].model is not None and data_origin.inputs[0].model is None
    if data_origin.is_empty or (is_consistent and lacks_model):
        return pretrained_origin
    return data_origin


def compute_kept_row_mask(training_origin: Origin, dataset: Activations, row_indices: np.ndarray) -> np.ndarray:
    """Return which of the ascending `row_indices` are at positions that the SAE reads, as far as `dataset` records."""
    site = training_origin.inputs[0]
    if dataset.tokens is not None and site.position_slice is not None:
        _, positions = dataset.tokens.read_tokens(row_indices)
        return site.compute_position_mask(positions)
    if dataset.bos_interval is not None:
        positions = row_indices % dataset.bos_interval
        return site.compute_position_mask(positions) & ((positions > 0) | bool(site.keep_special))
    return np.ones(len(row_indices), bool)


def select_kept_rows(
    training_origin: Origin, dataset: Activations, row_indices: np.ndarray | None
) -> np.ndarray | None:
    """Apply `compute_kept_row_mask` to `row_indices`. None means all rows, in the argument and in the result."""
    if dataset.bos_interval is None and training_origin.inputs[0].position_slice is None:
        return row_indices
    if row_indices is None:
        row_indices = np.arange(len(dataset))
    return row_indices[compute_kept_row_mask(training_origin, dataset, row_indices)]


def _find_mismatch(expected: SiteOrigin, actual: SiteOrigin) -> tuple[str, str] | None:
    """Describe the SAE's and the data's activations if they are different tensors."""
    if is_same_model(expected, actual) is False:
        return f"activations of {format_model(expected)}", f"those of {format_model(actual)}"
    if expected.site is None or actual.site is None:
        return None
    model_type = expected.model_type or actual.model_type
    if not may_be_same_site(str(expected.site), str(actual.site), model_type):
        return f"the site {expected.site}", f"the site {actual.site}"
    # `module` is recorded only by this package's capture, which stores a model's raw activations.
    if actual.centred and expected.module is not None and not expected.centred:
        return "uncentred activations", "activations that TransformerLens centred"
    if expected.value_bias_folded and actual.module is not None and model_type not in MODEL_TYPES_WITHOUT_VALUE_BIAS:
        return "hook_z without the value bias, which `sae eval --text` subtracts", "hook_z with that bias"
    return None


def _find_difference(expected: SiteOrigin, actual: SiteOrigin) -> tuple[str, str] | None:
    """Describe a difference that may be harmless, but that can make the results worse than the SAE deserves."""
    if expected.model and actual.model and is_same_model(expected, actual) is None:
        return (
            f"activations of {format_model(expected)}",
            f"those of {format_model(actual)}, possibly another model",
        )
    if expected.context and actual.context and actual.context > expected.context:
        return f"sequences of {expected.context} tokens", f"sequences of up to {actual.context}"
    if expected.prepend_bos is False and actual.prepend_bos:
        return "sequences without BOS", "sequences that start with BOS"
    if expected.prepend_bos and actual.prepend_bos is False:
        return "sequences that start with BOS", "sequences without BOS"
    return None
