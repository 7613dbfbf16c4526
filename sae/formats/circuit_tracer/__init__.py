"""The readers and the writer for circuit-tracer: a directory with `config.yaml` and the weights of every layer.

Their encoders and skip connections read `x` with nothing subtracted. Their JumpReLU is `pre * (pre > threshold)`.
"""

from sae.formats.circuit_tracer.reader import check_config, read_cross_layer_transcoder, read_sae, read_set, read_yaml
from sae.formats.circuit_tracer.schema import (
    CONFIG_FILE_NAME,
    DECODER_FILE_TEMPLATE,
    ENCODER_FILE_TEMPLATE,
    TRAINING_CONFIG_FILE_NAMES,
    WEIGHTS_FILE_PATTERN,
    WEIGHTS_FILE_TEMPLATE,
)

__all__ = [
    "CONFIG_FILE_NAME",
    "DECODER_FILE_TEMPLATE",
    "ENCODER_FILE_TEMPLATE",
    "TRAINING_CONFIG_FILE_NAMES",
    "WEIGHTS_FILE_PATTERN",
    "WEIGHTS_FILE_TEMPLATE",
    "check_config",
    "read_cross_layer_transcoder",
    "read_sae",
    "read_set",
    "read_yaml",
]
