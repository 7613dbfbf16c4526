"""The names that circuit-tracer's readers and writer share. A template takes the layer's index."""

CONFIG_FILE_NAME = "config.yaml"
TRAINING_CONFIG_FILE_NAMES = ("wandb-config.yaml", "wanb-config.yaml")
"""Found in the Qwen3 releases, some of which misspell the name."""

PER_LAYER_KIND = "transcoder_set"
WEIGHTS_FILE_TEMPLATE = "layer_{}.safetensors"
WEIGHTS_FILE_PATTERN = r"layer_(?P<layer>\d+)\.safetensors"
THRESHOLD_KEY = "activation_function.threshold"

CROSS_LAYER_KIND = "cross_layer_transcoder"
ENCODER_FILE_TEMPLATE = "W_enc_{}.safetensors"
DECODER_FILE_TEMPLATE = "W_dec_{}.safetensors"
