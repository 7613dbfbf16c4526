"""The SAELens format, current and legacy: a directory with `cfg.json` and `sae_weights.safetensors`."""

from sae.formats.saelens.reader import check_config, read_sae
from sae.formats.saelens.schema import CONFIG_FILE_NAME, SCALER_FILE_NAME, WEIGHTS_FILE_NAME
from sae.formats.saelens.writer import write_sae

__all__ = ["CONFIG_FILE_NAME", "SCALER_FILE_NAME", "WEIGHTS_FILE_NAME", "check_config", "read_sae", "write_sae"]
