"""The jobs of the wide benchmark that use a given SAE, and the toy models."""

from dataclasses import replace
from functools import partial

import safetensors.torch
import torch
from wide import baselines
from wide.comparison import (
    PYTORCH,
    PYTORCH_TRAINING,
    SAELENS,
    SPARSIFY,
    compare_calls,
    compare_with_costs,
    format_flags,
    scale_seconds,
)
from wide.cost import measure_call
from wide.inputs import Shape, create_sae_and_inputs, create_scratch_path, export_sae, save_activations
from wide.results import JobResult

import sae
from sae.dashboards.latent_browser import MAX_BROWSER_LATENTS

REPORT_EVAL_ROWS = 2**15
MAX_QUERY_COUNT = 256
TOY_SPARSITY = 0.95
TOY_TOTAL_STEPS = 8 * 2000
"""By default, `sae.toy` trains eight random restarts for 2,000 steps each."""
TOY_BASELINE_STEPS = 200


@torch.no_grad()
def measure_inference(shape: Shape, arch: str = "l1", method: str = "forward") -> JobResult:
    model, x = create_sae_and_inputs(arch, shape)
    peer_models = {SAELENS: baselines.load_with_saelens(export_sae(model, "saelens"))}
    if arch in ("l1", "topk"):
        peer_models[PYTORCH] = baselines.convert_to_plain_sae(model)
    if arch == "topk":
        peer_models[SPARSIFY] = baselines.load_with_sparsify(export_sae(model, "sparsify"))
    peer_functions = {peer: partial(getattr(peer_model, method), x) for peer, peer_model in peer_models.items()}
    return compare_calls(partial(getattr(model, method), x), peer_functions)


def measure_encoding(shape: Shape) -> JobResult:
    return measure_inference(shape, method="encode")


def measure_evaluation(shape: Shape, include_command: bool = False) -> JobResult:
    model, x = create_sae_and_inputs("l1", shape)
    saelens_directory = export_sae(model, "saelens")
    peer_functions = {
        SAELENS: baselines.build_saelens_evaluation(baselines.load_with_saelens(saelens_directory), x),
        PYTORCH: partial(baselines.evaluate_plain_sae, baselines.convert_to_plain_sae(model), x),
    }
    arguments = ["eval", saelens_directory, "--data", save_activations(x)] if include_command else None
    return compare_calls(lambda: sae.evaluate(model, x), peer_functions, arguments)


@torch.no_grad()
def measure_loading(shape: Shape, export_format: str) -> JobResult:
    """Measure loading and one forward pass, because a memory-mapped file is not read until it is used.

    SAELens maps its file. Plain PyTorch copies the weights with `load_state_dict`, and verifies nothing.
    """
    model, x = create_sae_and_inputs("l1", shape)
    saelens_directory = export_sae(model, "saelens")
    sae_path = export_sae(model, export_format)
    plain_path = create_scratch_path()
    safetensors.torch.save_model(baselines.convert_to_plain_sae(model), plain_path)
    peer_functions = {
        SAELENS: lambda: baselines.load_with_saelens(saelens_directory)(x),
        PYTORCH: lambda: baselines.load_plain_sae(plain_path)(x),
    }
    return compare_calls(lambda: sae.load(sae_path)(x), peer_functions)


def measure_export(shape: Shape, include_command: bool = False) -> JobResult:
    model, _ = create_sae_and_inputs("l1", shape)
    saelens_sae = baselines.load_with_saelens(export_sae(model, "saelens"))
    peer_functions = {SAELENS: lambda: saelens_sae.save_model(create_scratch_path())}
    arguments = None
    if include_command:
        arguments = ["export", export_sae(model, "sae"), *format_flags(format="saelens", out=create_scratch_path())]
    return compare_calls(lambda: export_sae(model, "saelens"), peer_functions, arguments)


@torch.no_grad()
def measure_report(shape: Shape, include_command: bool = False) -> JobResult:
    """The peers compute a report's metrics, top activations and nearest latents, and write no page."""
    model, x = create_sae_and_inputs("l1", shape)
    saelens_directory = export_sae(model, "saelens")
    saelens_sae = baselines.load_with_saelens(saelens_directory)
    plain_sae = baselines.convert_to_plain_sae(model)
    eval_rows = x[:REPORT_EVAL_ROWS]

    # Time the search for some latents, and extrapolate to all that a report shows.
    query_count = min(MAX_QUERY_COUNT, shape.latent_count)
    search_cost = measure_call(partial(baselines.find_nearest_latents, model.directions, query_count))
    search_seconds = search_cost.seconds * min(MAX_BROWSER_LATENTS, shape.latent_count) / query_count
    peer_costs = {}
    for peer, peer_model, evaluate in (
        (SAELENS, saelens_sae, baselines.build_saelens_evaluation(saelens_sae, eval_rows)),
        (PYTORCH, plain_sae, partial(baselines.evaluate_plain_sae, plain_sae, eval_rows)),
    ):
        eval_cost = measure_call(evaluate)
        examples_cost = measure_call(partial(baselines.find_top_activations, peer_model.encode, x))
        peer_costs[peer] = replace(eval_cost, seconds=eval_cost.seconds + examples_cost.seconds + search_seconds)

    data_path = save_activations(x)
    arguments = ["report", saelens_directory, *format_flags(data=data_path, out=create_scratch_path())]
    return compare_with_costs(
        lambda: sae.report(saelens_directory, data=data_path, out=create_scratch_path(), quiet=True),
        peer_costs,
        arguments if include_command else None,
    )


def measure_toy_training(feature_count: int, hidden_size: int, include_command: bool = False) -> JobResult:
    """The peer's time is extrapolated from `TOY_BASELINE_STEPS` steps of one model."""
    partial_cost = measure_call(
        lambda: baselines.train_toy_with_autograd(feature_count, hidden_size, TOY_SPARSITY, TOY_BASELINE_STEPS)
    )
    peer_costs = {PYTORCH_TRAINING: scale_seconds(partial_cost, TOY_TOTAL_STEPS / TOY_BASELINE_STEPS)}
    settings = {"features": feature_count, "dims": hidden_size, "sparsity": TOY_SPARSITY}
    arguments = ["toy", *format_flags(**settings, out=create_scratch_path())] if include_command else None
    return compare_with_costs(lambda: sae.toy(**settings, quiet=True), peer_costs, arguments)
