"""The reader and writer for EleutherAI's sparsify: a directory with `cfg.json` and `sae.safetensors`.

Their encoder reads `x - b_dec` in an autoencoder and `x` in a transcoder. Their skip connection reads `x`.
"""

from sae.formats.sparsify.reader import check_config, read_sae
from sae.formats.sparsify.schema import CONFIG_FILE_NAME, WEIGHTS_FILE_NAME
from sae.formats.sparsify.writer import write_sae

__all__ = ["CONFIG_FILE_NAME", "WEIGHTS_FILE_NAME", "check_config", "read_sae", "write_sae"]
