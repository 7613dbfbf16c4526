"""sparsify's file names and activation functions."""

CONFIG_FILE_NAME = "cfg.json"
RUN_CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_NAME = "sae.safetensors"
SUPPORTED_ARCHITECTURES = ("topk", "groupmax")
