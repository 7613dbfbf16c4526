"""SAELens' file names, and the mapping from its config values to ours."""

CONFIG_FILE_NAME = "cfg.json"
WEIGHTS_FILE_NAME = "sae_weights.safetensors"
SCALER_FILE_NAME = "activation_scaler.json"

ARCHITECTURE_BY_SAELENS_NAME = {"standard": "l1", "topk": "topk", "jumprelu": "jumprelu", "gated": "gated"}
ROW_NORM_BY_SAELENS_NAME = {"none": None, "layer_norm": "layer", "constant_norm_rescale": "length"}
"""The key is their `normalize_activations`."""
