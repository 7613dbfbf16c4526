"""The reader for OpenAI's GPT-2 autoencoders (Gao et al., 2024): one `.pt` state dict per layer."""

import re
from pathlib import Path

from sae.errors import UserError
from sae.formats.conversion import build_imported_sae, build_origin
from sae.formats.validation import build_unsupported_error, format_names, reject_unknown_tensors
from sae.models import SAE
from sae.origin import Origin
from sae.utils.torch_pickle import load_torch_file

ARCHITECTURE_BY_ACTIVATION = {("ReLU", "ReLU"): "l1", ("TopK", "ReLU"): "topk", ("TopK", "Identity"): "topk-signed"}
"""The key is their `(activation, postact_fn)`."""
HOOK_BY_LOCATION = {
    "resid_post_mlp": "hook_resid_post",
    "resid_post_attn": "hook_resid_mid",
    "resid_delta_mlp": "hook_mlp_out",
    "resid_delta_attn": "hook_attn_out",
    "mlp_post_act": "mlp.hook_post",
}
IGNORED_KEYS = ("stats_last_nonzero", "latents_activation_frequency", "latents_mean_square")
"""Training statistics."""
ACTIVATION_KEYS = ("activation", "activation.k", "activation.postact_fn", "activation_state_dict")
CONTEXT_LENGTH = 64


def read_sae(path: Path) -> SAE:
    """Read the state dict at `path`. This is the reader for every `.pt` file whose name identifies no format."""
    stored = dict(load_torch_file(path))
    if "pre_bias" not in stored and "latent_bias" not in stored:
        raise build_unsupported_error(path, f"a state dict with the keys {format_names(stored)}")
    # The activation's options are either flattened, as in "activation.k", or nested.
    activation_options = {name.removeprefix("activation."): value for name, value in stored.items()}
    activation_options |= stored.get("activation_state_dict", {})
    activation = stored.get("activation", "ReLU")
    post_activation = activation_options.get("postact_fn", "ReLU")
    arch = ARCHITECTURE_BY_ACTIVATION.get((activation, post_activation))
    if arch is None:
        raise UserError(
            f"{path} has the unsupported activation {activation} with {post_activation}.",
            "Pass a ReLU or TopK autoencoder.",
        )

    tensors = {
        "w_enc": stored.pop("encoder.weight"),
        "b_enc": stored.pop("latent_bias"),
        "w_dec": stored.pop("decoder.weight").T,
        "b_dec": stored.pop("pre_bias"),
    }
    for name in IGNORED_KEYS + ACTIVATION_KEYS:
        stored.pop(name, None)
    reject_unknown_tensors(path, stored)
    if activation == "TopK":
        model = build_imported_sae(arch, tensors, subtracts_b_dec=True, k=activation_options["k"], row_norm="layer")
    else:
        model = build_imported_sae(arch, tensors, subtracts_b_dec=True)
    model.origin_record = _infer_origin(path)
    return model


def _infer_origin(path: Path) -> Origin:
    """Infer the site from the published path, `<location>.../<layer>.pt`."""
    location = re.search("|".join(HOOK_BY_LOCATION), path.absolute().as_posix())
    if location is None or not path.stem.isdigit():
        return Origin()
    site = f"blocks.{path.stem}.{HOOK_BY_LOCATION[location[0]]}"
    return build_origin("gpt2", [site], CONTEXT_LENGTH)
