"""Small stand-ins for the files of each layout in SAELens' registry, and a mock of the hub that serves them.

A stand-in has the file names, config keys and tensor shapes that SAELens' loader for its layout reads.
"""

import io
import json
import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import yaml
from huggingface_hub.errors import EntryNotFoundError

WIDTH = 16
LATENT_COUNT = 128
"""At least the largest k of Qwen Scope."""
WEIGHTS_SUFFIXES = (".safetensors", ".pt", ".pth", ".npz")

Files = dict[str, bytes]
"""The contents of a repository, by path."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One SAE in the registry."""

    release: str
    sae_id: str
    repository: str
    path: str
    model_name: str
    layout: str
    """The name of SAELens' loader."""
    activation_scale: float | None

    @property
    def layer(self) -> int:
        match = re.search(r"(?:layer_?|blocks\.|[-_/]L)(\d+)", self.path)
        return int(match[1]) if match else 0


class MockHub:
    """Serves `files` from a directory with the layout of the hub's cache, and records what was downloaded."""

    def __init__(self, cache_directory: Path, repository: str, files: Files) -> None:
        self.snapshot_directory = cache_directory / f"models--{repository.replace('/', '--')}" / "snapshots" / "0"
        self.files = files
        self.downloaded_paths: set[str] = set()

    def snapshot_download(self, repository: str, allow_patterns: list[str]) -> str:
        for path in self.files:
            if any(fnmatchcase(path, pattern) for pattern in allow_patterns):
                self.hf_hub_download(repository, path)
        return str(self.snapshot_directory)

    def list_repo_files(self, repository: str) -> list[str]:
        return list(self.files)

    def hf_hub_download(self, repo_id: str, filename: str, subfolder: str | None = None, **options: object) -> str:
        path = f"{subfolder}/{filename}" if subfolder else filename
        if path not in self.files:
            raise EntryNotFoundError(path)
        local_path = self.snapshot_directory / path
        if path not in self.downloaded_paths:
            local_path.parent.mkdir(parents=True, exist_ok=True)
            local_path.write_bytes(self.files[path])
            self.downloaded_paths.add(path)
        return str(local_path)

    def get_tensor_shapes(self, repository: str, path: str) -> dict[str, list[int]]:
        return {name: list(tensor.shape) for name, tensor in safetensors.torch.load(self.files[path]).items()}

    def has_downloaded_weights(self) -> bool:
        return any(path.endswith(WEIGHTS_SUFFIXES) for path in self.downloaded_paths)


def build_files(entry: Entry) -> Files:
    """Return the stand-in repository for `entry`, with random weights from the global generator."""
    return BUILDER_BY_LAYOUT[entry.layout](entry)


def make_weights(names: str, transposed_names: str = "") -> dict[str, torch.Tensor]:
    """Return the encoder [d, n], its bias, the decoder [n, d] and its bias, under the space-separated `names`."""
    shapes = [(WIDTH, LATENT_COUNT), (LATENT_COUNT,), (LATENT_COUNT, WIDTH), (WIDTH,)]
    weights = {name: 0.3 * torch.randn(shape) for name, shape in zip(names.split(), shapes, strict=True)}
    return weights | {name: weights[name].T.contiguous() for name in transposed_names.split()}


def make_linear_weights(encoder_name: str = "encoder", decoder_name: str = "decoder") -> dict[str, torch.Tensor]:
    """Return the state dict of two `nn.Linear` layers."""
    names = f"{encoder_name}.weight {encoder_name}.bias {decoder_name}.weight {decoder_name}.bias"
    return make_weights(names, f"{encoder_name}.weight {decoder_name}.weight")


def serialize_json(config: dict[str, object]) -> bytes:
    return json.dumps(config).encode()


def serialize_state_dict(state: dict[str, torch.Tensor]) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def build_saelens_files(entry: Entry) -> Files:
    hook_name = re.search(r"blocks\.\d+\.hook_(resid_pre|resid_post|mlp_out)", entry.path)
    config = {
        "d_in": WIDTH,
        "d_sae": LATENT_COUNT,
        "dtype": "torch.float32",
        "model_name": entry.model_name,
        "hook_point": hook_name[0] if hook_name else f"blocks.{entry.layer}.hook_resid_post",
        "context_size": 256,
        "normalize_activations": entry.activation_scale is not None,
        "model_from_pretrained_kwargs": {},
    }
    tensors = make_weights("W_enc b_enc W_dec b_dec")
    if "-v5-" in entry.release:
        config["activation_fn_str"] = "topk"
        config["activation_fn_kwargs"] = {"k": 32}
        config["normalize_activations"] = "layer_norm"
    elif "matryoshka" in entry.release + entry.path:
        config["architecture"] = "jumprelu"
        tensors["threshold"] = torch.rand(LATENT_COUNT)
    else:
        tensors["scaling_factor"] = torch.ones(LATENT_COUNT)
    return {
        f"{entry.path}/cfg.json": serialize_json(config),
        f"{entry.path}/sae_weights.safetensors": safetensors.torch.save(tensors),
    }


def build_gemma_scope_files(entry: Entry) -> Files:
    tensors = make_weights("W_enc b_enc W_dec b_dec") | {"threshold": torch.rand(LATENT_COUNT)}
    buffer = io.BytesIO()
    np.savez(buffer, **{name: tensor.numpy() for name, tensor in tensors.items()})
    return {f"{entry.path}/params.npz": buffer.getvalue()}


def build_gemma_scope_2_files(entry: Entry) -> Files:
    site_type = entry.path.split("/")[0].removesuffix("_all")
    input_tensor = {
        "resid_post": "output",
        "attn_out": "self_attn.o_proj.input",
        "mlp_out": "post_feedforward_layernorm.output",
        "transcoder": "pre_feedforward_layernorm.output",
    }[site_type]
    config = {
        "type": "transcoder" if site_type == "transcoder" else "sae",
        "architecture": "jump_relu",
        "model_name": entry.repository.replace("gemma-scope-2", "gemma-3"),
        "affine_connection": "affine" in entry.path,
        "hf_hook_point_in": f"model.layers.{entry.layer}.{input_tensor}",
        "hf_hook_point_out": f"model.layers.{entry.layer}.{input_tensor.replace('pre_', 'post_')}",
    }
    tensors = make_weights("w_enc b_enc w_dec b_dec") | {"threshold": torch.rand(LATENT_COUNT)}
    if config["affine_connection"]:
        tensors["affine_skip_connection"] = torch.randn(WIDTH, WIDTH)
    files = {f"{entry.path}/params.safetensors": safetensors.torch.save(tensors)}
    # SAELens also supports directories without a config, so both cases are covered.
    if entry.layer % 2 == 1:
        files[f"{entry.path}/config.json"] = serialize_json(config)
    return files


def build_dictionary_learning_files(entry: Entry) -> Files:
    trainer = {"activation_dim": WIDTH, "dict_size": LATENT_COUNT, "layer": entry.layer, "lm_name": entry.model_name}
    if entry.repository != "canrager/lm_sae":
        trainer["submodule_name"] = f"resid_post_layer_{entry.layer}"
    state = make_weights("encoder.weight encoder.bias decoder.weight b_dec", "encoder.weight decoder.weight")
    batch_topk_buffers = {"k": torch.tensor(8), "threshold": torch.tensor(0.5)}
    if "matryoshka" in entry.path.lower():
        trainer["dict_class"] = "MatryoshkaBatchTopKSAE"
        state = make_weights("W_enc b_enc W_dec b_dec") | batch_topk_buffers
        state["group_sizes"] = torch.tensor([8, LATENT_COUNT - 8])
    elif "andyrdt" in entry.release:
        trainer["dict_class"] = "BatchTopKSAE"
        state |= batch_topk_buffers
    elif "topk" in entry.path:
        trainer |= {"dict_class": "AutoEncoderTopK", "k": 8}
    elif "gated" in entry.path:
        trainer["dict_class"] = "GatedAutoEncoder"
        state["decoder_bias"] = state.pop("b_dec")
        state["gate_bias"] = state.pop("encoder.bias")
        state |= {"mag_bias": torch.randn(LATENT_COUNT), "r_mag": torch.rand(LATENT_COUNT)}
    else:
        trainer["dict_class"] = "AutoEncoder"
        state["bias"] = state.pop("b_dec")
        # Its trainers keep unit norms. With other norms, dictionary_learning and SAELens scale the latents differently.
        state["decoder.weight"] /= state["decoder.weight"].norm(dim=0)
    config = {"trainer": trainer, "buffer": {"io": "out", "ctx_len": 256}}
    return {f"{entry.path}/config.json": serialize_json(config), f"{entry.path}/ae.pt": serialize_state_dict(state)}


def build_llama_scope_files(entry: Entry) -> Files:
    hook = {"R": "hook_resid_post", "M": "hook_mlp_out", "A": "hook_attn_out"}[entry.path.split("-")[-2][-1]]
    mean_norm = WIDTH**0.5 / entry.activation_scale
    config = {
        "d_model": WIDTH,
        "d_sae": LATENT_COUNT,
        "hook_point_in": f"blocks.{entry.layer}.{hook}",
        "hook_point_out": f"blocks.{entry.layer}.{hook}",
        "jump_relu_threshold": 0.2 * mean_norm,
        "dataset_average_activation_norm": {"in": mean_norm, "out": mean_norm},
    }
    tensors = {name: tensor.bfloat16() for name, tensor in make_linear_weights().items()}
    return {
        f"{entry.path}/hyperparams.json": serialize_json(config),
        f"{entry.path}/checkpoints/final.safetensors": safetensors.torch.save(tensors),
    }


def build_llama_scope_r1_files(entry: Entry) -> Files:
    hook_name = f"blocks.{entry.layer}.hook_resid_post"
    config = {"d_model": WIDTH, "expansion_factor": LATENT_COUNT // WIDTH, "hook_point_in": hook_name}
    tensors = make_linear_weights() | {"log_jumprelu_threshold": -torch.rand(LATENT_COUNT)}
    tensors[f"dataset_average_activation_norm.{hook_name}"] = torch.tensor(WIDTH**0.5 / entry.activation_scale)
    return {
        f"{entry.path}/config.json": serialize_json(config),
        f"{entry.path}/sae_weights.safetensors": safetensors.torch.save(tensors),
    }


def build_circuit_tracer_files(entry: Entry) -> Files:
    training_config = {"d_model": {"value": WIDTH}, "d_feature": {"value": LATENT_COUNT}, "batch_size": {"value": 512}}
    files = {
        entry.path: safetensors.torch.save(make_weights("W_enc b_enc W_dec b_dec", "W_enc")),
        "wanb-config.yaml" if "lowl0" in entry.release else "wandb-config.yaml": yaml.dump(training_config).encode(),
    }
    if "14b" not in entry.release:
        config = {"model_name": entry.model_name, "model_kind": "transcoder_set"}
        config |= {"feature_input_hook": "mlp.hook_in", "feature_output_hook": "hook_mlp_out"}
        files["config.yaml"] = yaml.dump(config).encode()
    return files


def build_attention_files(entry: Entry) -> Files:
    config = {"act_size": WIDTH, "dict_size": LATENT_COUNT, "act_name": f"blocks.{entry.layer}.attn.hook_z"}
    return {
        entry.path: serialize_state_dict(make_weights("W_enc b_enc W_dec b_dec")),
        entry.path.replace(".pt", "_cfg.json"): serialize_json(config),
    }


BUILDER_BY_LAYOUT = {
    "sae_lens": build_saelens_files,
    "gemma_2": build_gemma_scope_files,
    "gemma_2_transcoder": build_gemma_scope_files,
    "gemma_3": build_gemma_scope_2_files,
    "dictionary_learning_1": build_dictionary_learning_files,
    "llama_scope": build_llama_scope_files,
    "llama_scope_r1_distill": build_llama_scope_r1_files,
    "mwhanna_transcoder": build_circuit_tracer_files,
    "connor_rob_hook_z": build_attention_files,
    "qwen_scope": lambda entry: {
        entry.path: serialize_state_dict(make_weights("W_enc b_enc W_dec b_dec", "W_enc W_dec"))
    },
    "goodfire": lambda entry: {
        entry.path: serialize_state_dict(make_linear_weights("encoder_linear", "decoder_linear"))
    },
    "deepseek_r1": lambda entry: {entry.path: serialize_state_dict(make_linear_weights())},
    # These must be rejected before a download, so their contents are never read.
    "temporal": lambda entry: {f"{entry.path}/conf.yaml": b"", f"{entry.path}/latest_ckpt.safetensors": b""},
    "befond": lambda entry: {entry.path: b""},
    "mntss_clt_layer_transcoder": lambda entry: {f"W_{part}_{entry.path}.safetensors": b"" for part in ("enc", "dec")},
}
