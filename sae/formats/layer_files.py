"""Helpers for the formats that store the transcoders of a whole model as one file per layer."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from torch import Tensor

from sae.errors import UserError
from sae.formats.conversion import check_weights_finite
from sae.models import CrossLayerTranscoder
from sae.origin import Origin

LAYER_INDEX_GLOBS = ("[0-9]", "[0-9][0-9]", "[0-9][0-9][0-9]")
"""A `*` would also match subdirectories in a hub download."""


def list_layer_globs(file_template: str) -> list[str]:
    """Return the patterns that match `file_template` with any layer index."""
    return [file_template.format(index_glob) for index_glob in LAYER_INDEX_GLOBS]


def count_layer_files(directory: Path, file_template: str) -> int:
    """Return the number of files in `directory` that match `file_template`."""
    return sum(len(list(directory.glob(pattern))) for pattern in list_layer_globs(file_template))


def list_layer_files(directory: Path, file_template: str) -> list[Path]:
    """Return the files of the layers in order. Raise UserError unless their indices are consecutive from 0."""
    paths = [directory / file_template.format(layer) for layer in range(count_layer_files(directory, file_template))]
    for path in paths:
        if not path.exists():
            raise UserError(f"The set {directory} is incomplete: {path} does not exist.", "Add every layer's file.")
    return paths


def build_cross_layer_transcoder(
    layers: Sequence[Mapping[str, Tensor]], origins: Sequence[Origin]
) -> CrossLayerTranscoder:
    """Build a transcoder from another framework's weights.

    Args:
        layers: Each layer's tensors, with the names and shapes of the arguments of `CrossLayerTranscoder.from_layers`.
        origins: Each layer's input site and target site.

    Raises:
        ValueError: The layers are inconsistent, or a weight is not finite.
    """
    for tensors in layers:
        if tensors.keys() != layers[0].keys():
            raise ValueError(f"one layer has the tensors {sorted(layers[0])}, but another has {sorted(tensors)}")
        check_weights_finite(tensors)
    model = CrossLayerTranscoder.from_layers(**{name: [tensors[name] for tensors in layers] for name in layers[0]})
    inputs = tuple(origin.inputs[0] for origin in origins)
    targets = tuple(origin.targets[0] for origin in origins)
    model.origin_record = Origin(inputs, targets)
    return model
