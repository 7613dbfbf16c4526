"""The baselines of the wide benchmark, except those that train an SAE or run a language model."""

import itertools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace

import safetensors.torch
import torch
from plain_pytorch import PlainSAE
from torch import Tensor, nn

import sae

BATCH_SIZE = 2048
TOY_BATCH_SIZE = 256


def load_with_saelens(directory: Path) -> nn.Module:
    import sae_lens

    return sae_lens.SAE.load_from_disk(directory)


def load_with_sparsify(directory: Path) -> nn.Module:
    import sparsify

    return sparsify.SparseCoder.load_from_disk(directory)


@torch.no_grad()
def convert_to_plain_sae(model: sae.SAE) -> PlainSAE:
    """Return a copy of an `l1` or `topk` SAE."""
    state = {name: getattr(model, name).clone() for name in ("w_enc", "w_dec", "b_dec")}
    state["b_enc"] = model.b_enc + model.w_enc @ (model.b_dec - model.centre)
    plain_sae = _create_uninitialized_sae(model.width, model.latents, model.options.get("l0"))
    plain_sae.load_state_dict(state)
    return plain_sae


def load_plain_sae(path: Path) -> PlainSAE:
    state = safetensors.torch.load_file(path)
    latent_count, width = state["w_enc"].shape
    plain_sae = _create_uninitialized_sae(width, latent_count, None)
    plain_sae.load_state_dict(state)
    return plain_sae


def _create_uninitialized_sae(width: int, latent_count: int, k: float | None) -> PlainSAE:
    with torch.device("meta"):
        plain_sae = PlainSAE(width, latent_count, k and int(k))
    return plain_sae.to_empty(device="cpu")


@torch.no_grad()
def evaluate_plain_sae(plain_sae: PlainSAE, x: Tensor) -> dict[str, Tensor]:
    """Return the main metrics of `sae.evaluate`, in float32 and without separating attention sinks."""
    sums = defaultdict(float)
    mean = x.mean(0)
    for batch in x.split(BATCH_SIZE):
        z, x_hat = plain_sae.run(batch)
        sums["firing_counts"] += z.sign_().sum(0)
        sums["squared_errors"] += (x_hat - batch).square().sum(0)
        sums["squared_deviations"] += (batch - mean).square().sum(0)
        for suffix, target, output in (("", batch, x_hat), ("_centred", batch - mean, x_hat - mean)):
            target_norms = target.norm(dim=1)
            output_norms = output.norm(dim=1)
            dot_products = torch.linalg.vecdot(target, output)
            sums[f"cosine{suffix}"] += (dot_products / (target_norms * output_norms)).sum()
            sums[f"norm_ratio{suffix}"] += (output_norms / target_norms).sum()
            sums[f"squared_output_norm{suffix}"] += output_norms.square().sum()
            sums[f"dot_product{suffix}"] += dot_products.sum()
    return {name: total / len(x) for name, total in sums.items()}


def build_saelens_evaluation(saelens_sae: nn.Module, x: Tensor) -> Callable[[], object]:
    """Return SAELens' evaluation function, bound to a mock language model whose activations are the rows of `x`."""
    from sae_lens.evals import get_sparsity_and_variance_metrics
    from sae_lens.training.activation_scaler import ActivationScaler

    hook_name = "blocks.0.hook_resid_pre"
    saelens_sae.cfg.metadata.hook_name = hook_name
    batches = x.split(BATCH_SIZE)
    model_batches = itertools.cycle(batches)
    store_batches = itertools.cycle(batches)

    def run_with_cache(*_: object, **__: object) -> tuple[None, dict[str, Tensor]]:
        return None, {hook_name: next(model_batches)[None].float()}

    def get_batch_tokens(_: object) -> Tensor:
        return torch.zeros(1, len(next(store_batches)))

    mock_model = SimpleNamespace(run_with_cache=run_with_cache)
    mock_store = SimpleNamespace(get_batch_tokens=get_batch_tokens, seqpos_slice=(None,))
    metric_flags = [True] * 4  # norms, sparsity, variance and each latent's density

    @torch.no_grad()
    def evaluate() -> object:
        return get_sparsity_and_variance_metrics(
            saelens_sae, mock_model, mock_store, ActivationScaler(), len(batches), *metric_flags, 1, {}
        )

    return evaluate


@torch.no_grad()
def find_top_activations(encode: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Return each latent's eight largest activations on `x`, which is the minimum that a latent browser needs."""
    top_values = x.new_zeros(0)
    for batch in x.split(BATCH_SIZE):
        candidates = torch.cat([top_values, encode(batch)])
        top_values = candidates.topk(min(8, len(batch)), dim=0).values
    return top_values


@torch.no_grad()
def find_nearest_latents(directions: Tensor, query_count: int) -> Tensor:
    """Return the nearest unit `directions` of the first `query_count` latents, which a report also lists."""
    return (directions[:query_count] @ directions.T).topk(6).indices


def train_toy_with_autograd(feature_count: int, hidden_size: int, sparsity: float, step_count: int) -> None:
    """Train one toy model as the notebook of "Toy Models of Superposition" does, with autograd and torch's Adam."""
    weight = nn.Parameter(0.3 * torch.randn(hidden_size, feature_count))
    bias = nn.Parameter(torch.zeros(feature_count))
    optimizer = torch.optim.Adam([weight, bias], 0.02)
    for _ in range(step_count):
        x = torch.rand(TOY_BATCH_SIZE, feature_count) * (torch.rand(TOY_BATCH_SIZE, feature_count) > sparsity)
        optimizer.zero_grad()
        reconstruction = (x @ weight.T @ weight + bias).relu()
        loss = (reconstruction - x).square().mean()
        loss.backward()
        optimizer.step()
