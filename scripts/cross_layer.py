"""Compare a cross-layer transcoder with per-layer transcoders, and time its training step beside two baselines.

    python scripts/cross_layer.py --model gpt2 --text TRAIN --held-out-text TEXT --caches DIRECTORY

quality: both kinds train on the same rows with the same --latents and --l0 per layer, and otherwise with their
defaults. They are scored on other documents by each layer's fraction of variance unexplained (FVU). JumpReLU can miss
its L0 in a short run: then repeat one kind with --transcoders and another --l0.

speed: one float32 CPU step, including the optimizer. The dense baseline has only the causal blocks, a plain ReLU and
fused Adam, so it is a lower bound on the cost of a dense implementation. --clt-training names a checkout of
https://github.com/EleutherAI/clt-training at commit 998af17, whose successor fails for untied decoders. Its encoder
gradient is a Triton kernel without a CPU fallback, which this script replaces with `torch.sparse.mm`. Both baselines
run without `torch.compile`.
"""

import argparse
import itertools
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import sae
from sae.config.schemas import TRANSCODER_KINDS, TrainConfig
from sae.data.buffer import open_buffer
from sae.data.dataset import Activations
from sae.training.resolved_config import resolve_config
from sae.training.trainer import Trainer

ARCHITECTURES = ["jumprelu", "batchtopk"]
FUSED_STEP_COUNT = 20
BASELINE_STEP_COUNT = 4
PLANNED_SAMPLES = 2**21
"""The length of the run whose first steps are timed. It determines the learning rate."""

StepFunction = Callable[[Tensor], object]
Score = tuple[float, list[float]]
"""The L0 of all layers together, and the explained variance of each layer."""


def open_cache(arguments: argparse.Namespace, name: str, text: Path, token_count: int) -> Activations:
    """Capture the input and the output of each MLP, unless `arguments.caches` already has them."""
    modules = [arguments.mlp.format(layer) for layer in range(arguments.layers)]
    settings = {"target_site": modules, "text": text, "tokens": token_count, "shuffle": True}
    inputs = [f"{module}:input" for module in modules]
    return sae.cache(arguments.model, inputs, **settings, out=arguments.caches / name, resume=True, quiet=True)


def split_layers(dataset: Activations) -> list[tuple[Tensor, Tensor]]:
    """Return the input and the target of each layer."""
    sites = dataset[:].split(dataset.layout.sites, 1)
    layer_count = len(dataset.layout.inputs)
    return list(zip(sites[:layer_count], sites[layer_count:], strict=True))


def score_per_layer(training_data: Activations, held_out_data: Activations, settings: dict[str, Any]) -> Score:
    total_l0 = 0.0
    explained_variances = []
    layers = zip(split_layers(training_data), split_layers(held_out_data), strict=True)
    for (x, target), (held_out_x, held_out_target) in layers:
        model = sae.train(x, target=target, **settings).sae
        metrics = sae.evaluate(model, held_out_x, target=held_out_target)
        total_l0 += metrics["l0"]
        explained_variances.append(metrics["explained_variance"])
    return total_l0, explained_variances


def score_cross_layer(training_data: Activations, held_out_data: Activations, settings: dict[str, Any]) -> Score:
    model = sae.train(training_data, transcoders="cross-layer", **settings).sae
    metrics = sae.evaluate(model, held_out_data)
    return metrics["l0"], metrics["explained_variance_by_site"]


def compare_quality(arguments: argparse.Namespace, training_data: Activations, held_out_data: Activations) -> None:
    print("| Architecture | Transcoders | L0 of all layers | Mean FVU | FVU by layer |\n" + "|---" * 5 + "|")
    for arch, kind in itertools.product(arguments.arch, arguments.transcoders):
        settings = {name: getattr(arguments, name) for name in ("latents", "l0", "samples", "seed")}
        settings |= {"arch": arch, "eval_rows": 1024, "quiet": True}
        score_function = score_per_layer if kind == "per-layer" else score_cross_layer
        l0, explained_variances = score_function(training_data, held_out_data, settings)
        fvus = [1 - value for value in explained_variances]
        fvu_by_layer = ", ".join(f"{fvu:.3f}" for fvu in fvus)
        print(f"| {arch} | {kind} | {l0:.1f} | {statistics.mean(fvus):.3f} | {fvu_by_layer} |", flush=True)


def build_trainer(arguments: argparse.Namespace, dataset: Activations, arch: str) -> Trainer:
    sizes = {"latents": arguments.speed_latents, "l0": arguments.l0, "batch": arguments.speed_batch}
    config = TrainConfig(transcoders="cross-layer", arch=arch, samples=PLANNED_SAMPLES, **sizes)
    buffer = open_buffer(dataset, None)
    return Trainer(buffer, resolve_config(config, buffer, torch.device("cpu")))


def build_dense_step(layer_count: int, width: int, latent_count: int) -> StepFunction:
    encoders = nn.ModuleList(nn.Linear(width, latent_count) for _ in range(layer_count))
    decoders = nn.ModuleList(nn.Linear((layer + 1) * latent_count, width) for layer in range(layer_count))
    optimizer = torch.optim.Adam([*encoders.parameters(), *decoders.parameters()], lr=1e-4, fused=True)

    def run_step(batch: Tensor) -> None:
        inputs, targets = batch.view(len(batch), 2, layer_count, width).permute(1, 2, 0, 3)
        z = torch.cat([encoder(x).relu() for encoder, x in zip(encoders, inputs, strict=True)], 1)
        outputs = torch.stack([decoder(z[:, : decoder.in_features]) for decoder in decoders])
        ((outputs - targets).square().sum() / len(batch)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def build_clt_training_step(checkout: Path, layer_count: int, width: int, latent_count: int, k: int) -> StepFunction:
    """Return the calls that the `Trainer` of clt-training makes for one batch, with its TopK and its Adam."""
    os.environ.update(SPARSIFY_DISABLE_TRITON="1", SPARSIFY_NO_COMPILE="1", TORCHDYNAMO_DISABLE="1")
    sys.path.insert(0, str(checkout))
    from sparsify import CrossLayerRunner, SparseCoder, SparseCoderConfig, fused_encoder

    def multiply_sparse_transpose(indices: Tensor, values: Tensor, dense: Tensor, N: int) -> Tensor:
        rows = torch.arange(len(indices)).repeat_interleave(indices.shape[1])
        coordinates = torch.stack([indices.flatten(), rows])
        sparse = torch.sparse_coo_tensor(coordinates, values.flatten(), (N, len(dense)), check_invariants=False)
        return torch.sparse.mm(sparse, dense)

    fused_encoder.triton_sparse_transpose_dense_matmul = multiply_sparse_transpose
    coders = nn.ModuleList(
        SparseCoder(width, SparseCoderConfig(num_latents=latent_count, k=k, transcode=True, n_targets=target_count))
        for target_count in range(layer_count, 0, -1)
    )
    optimizer = torch.optim.Adam(coders.parameters(), lr=1e-4)
    runner = CrossLayerRunner()

    def run_step(batch: Tensor) -> None:
        inputs, targets = batch.view(len(batch), 2, layer_count, width).permute(1, 2, 0, 3).contiguous()
        runner.reset()
        for layer, coder in enumerate(coders):
            runner(inputs[layer], targets[layer], coder, str(layer), detach_grad=True).fvu.backward()
            runner.restore()
        optimizer.step()
        optimizer.zero_grad()

    return run_step


def measure_step_ms(run_step: StepFunction, batches: Iterator[Tensor], count: int, clock: Callable[[], float]) -> float:
    """Return the median time of `count` steps, without the first, which compiles and allocates."""
    durations = []
    for batch in itertools.islice(batches, count):
        start_time = clock()
        run_step(batch)
        durations.append(clock() - start_time)
    return 1e3 * statistics.median(durations[1:])


def compare_speed(arguments: argparse.Namespace, dataset: Activations) -> None:
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    generator = torch.Generator().manual_seed(0)
    batches = (
        dataset.read_rows(torch.randint(len(dataset), (arguments.speed_batch,), generator=generator).numpy()).float()
        for _ in itertools.count()
    )
    shape = (arguments.layers, dataset.layout.inputs[0], arguments.speed_latents)
    baseline_ms = {"dense PyTorch": measure_step_ms(build_dense_step(*shape), batches, BASELINE_STEP_COUNT, clock)}
    if arguments.clt_training:
        run_step = build_clt_training_step(arguments.clt_training, *shape, arguments.l0)
        baseline_ms["clt-training"] = measure_step_ms(run_step, batches, BASELINE_STEP_COUNT, clock)

    print(f"{torch.get_num_threads()} threads; layers, width and latents per layer: {shape}")
    print("| Architecture | L0 of all layers | Step, ms | Baseline | Its step, ms | Speedup |\n" + "|---" * 6 + "|")
    for arch in arguments.arch:
        trainer = build_trainer(arguments, dataset, arch)
        step_ms = measure_step_ms(trainer.train_step, batches, FUSED_STEP_COUNT, clock)
        l0 = trainer.pop_firing_rates().sum()
        for name, milliseconds in baseline_ms.items():
            print(f"| {arch} | {l0:.1f} | {step_ms:.0f} | {name} | {milliseconds:.0f} | {milliseconds / step_ms:.1f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--held-out-text", type=Path, required=True)
    parser.add_argument("--caches", type=Path, required=True, help="Where the activations are kept between calls.")
    parser.add_argument("--clt-training", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["quality", "speed"], default=["quality", "speed"])
    parser.add_argument("--arch", nargs="+", choices=ARCHITECTURES, default=ARCHITECTURES)
    parser.add_argument("--transcoders", nargs="+", choices=TRANSCODER_KINDS, default=TRANSCODER_KINDS)
    parser.add_argument("--mlp", default="h.{}.mlp", help="The module path of a layer's MLP.")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=61_440)
    parser.add_argument("--held-out-tokens", type=int, default=8192)
    parser.add_argument("--latents", type=int, default=1024, help="Per layer.")
    parser.add_argument("--l0", type=int, default=16, help="Per layer.")
    parser.add_argument("--samples", type=int, default=120_000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--speed-latents", type=int, default=4096, help="Per layer.")
    parser.add_argument("--speed-batch", type=int, default=1024)
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, for one thread on a busy machine.")
    arguments = parser.parse_args()

    training_data = open_cache(arguments, "training", arguments.text, arguments.tokens)
    if "quality" in arguments.parts:
        held_out_data = open_cache(arguments, "held-out", arguments.held_out_text, arguments.held_out_tokens)
        compare_quality(arguments, training_data, held_out_data)
    if "speed" in arguments.parts:
        compare_speed(arguments, training_data)


if __name__ == "__main__":
    main()
