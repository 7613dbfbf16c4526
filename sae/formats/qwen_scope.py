"""The reader for Qwen Scope: one TopK SAE of the residual stream per `layer<N>.sae.pt` state dict."""

import re
from pathlib import Path

from sae.errors import UserError
from sae.formats.conversion import build_imported_sae, build_origin, read_optional_json
from sae.formats.releases import search_path
from sae.formats.validation import check_setting, reject_unknown_tensors, resolve_setting
from sae.models import SAE
from sae.utils.torch_pickle import load_torch_file

CONFIG_FILE_NAME = "config.json"
WEIGHTS_FILE_PATTERN = r"layer(?P<layer>\d+)\.sae\.pt"
RELEASE_PATTERN = r"SAE-Res-(?P<model>[^/]+)-W\d+K-L0_(?P<k>\d+)/"
CONTEXT_LENGTH = 1024


def read_sae(path: Path) -> SAE:
    """Read the state dict at `path`. `k` and the model come from the repository's config or its name."""
    config = read_optional_json(path.with_name(CONFIG_FILE_NAME))
    check_setting(path, "Qwen Scope model_type", config.get("model_type", "topk_sae"), ("topk_sae",))
    check_setting(path, "Qwen Scope hook_point", config.get("hook_point", "resid_post"), ("resid_post",))
    release = search_path(RELEASE_PATTERN, path)
    k = resolve_setting(path, "k", {"its config": config.get("k"), "its path": release and int(release["k"])})
    if k is None:
        raise UserError(
            f"{path} is a TopK SAE of Qwen Scope, but neither a config nor its path states k.",
            f"Copy the repository's {CONFIG_FILE_NAME} into the same directory.",
        )

    stored = dict(load_torch_file(path))
    tensors = {name.lower(): stored.pop(name) for name in ("W_enc", "W_dec", "b_enc", "b_dec")}
    tensors["w_dec"] = tensors["w_dec"].T
    reject_unknown_tensors(path, stored)

    model = build_imported_sae("topk", tensors, subtracts_b_dec=False, k=k)
    model_name = f"Qwen/{release['model']}" if release else config.get("base_model")
    file_name = re.fullmatch(WEIGHTS_FILE_PATTERN, path.name)
    site = f"blocks.{file_name['layer']}.hook_resid_post" if file_name else None
    model.origin_record = build_origin(model_name, [site], CONTEXT_LENGTH)
    return model
