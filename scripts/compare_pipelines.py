"""Time whole jobs, from the command to a saved TopK SAE, beside SAELens and sparsify.

    python scripts/compare_pipelines.py --model MODEL --site 3 --text train.jsonl --held-out held-out.jsonl
    python scripts/compare_pipelines.py ... --device cuda --latents 24576 --peer-batch 4096 --tokens 1e6 2e6

Each job is a new process, so its time includes imports, loading the model and tokenization. It excludes the
compilation of our kernels, which are cached on disk. Each peer trains once.
`sae train --stream` then runs with its defaults and its report, on each of `--tokens` in turn, until its fraction of
variance unexplained (FVU) on the held-out text is at most that of every peer. A peer's `time_ratio` is the time of the
first job that matches its FVU, divided by its own time.

The peers get shuffled, packed sequences from the batched tokenizer, skip special tokens, and use bfloat16 on a GPU.
sparsify's default learning rate is tuned for the default sizes on block 3 of GPT-2. SAELens' is the best for the longer
runs of `compare_peers.py`. The text files are JSON Lines.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

CONTEXT_LENGTH = 128
TOKENIZER_BATCH_SIZE = 64
WARMUP_FRACTION = 0.05
EVAL_BATCH_SIZE = 2048
WARM_UP_SAMPLES = 2**16


def load_sequences(arguments: argparse.Namespace, token_count: int) -> tuple[Tensor, int]:
    """Return shuffled sequences that start with the separator, [sequences, CONTEXT_LENGTH], and the separator's id."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    separator_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    lines = arguments.text.read_bytes().splitlines()
    random.Random(arguments.seed).shuffle(lines)
    token_ids: list[int] = []
    for start in range(0, len(lines), TOKENIZER_BATCH_SIZE):
        texts = [json.loads(line)["text"] for line in lines[start : start + TOKENIZER_BATCH_SIZE]]
        for encoding in tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False):
            token_ids += [*encoding.ids, separator_id]
        if len(token_ids) >= token_count:
            break
    sequence_count = min(len(token_ids), token_count) // (CONTEXT_LENGTH - 1)
    sequences = torch.tensor(token_ids[: sequence_count * (CONTEXT_LENGTH - 1)]).view(sequence_count, -1)
    sequences = torch.nn.functional.pad(sequences, (1, 0), value=separator_id)
    order = torch.randperm(sequence_count, generator=torch.Generator().manual_seed(arguments.seed))
    return sequences[order], separator_id


def get_model_dtype(arguments: argparse.Namespace) -> torch.dtype:
    return torch.float32 if arguments.device == "cpu" else torch.bfloat16


def train_sparsify(arguments: argparse.Namespace) -> None:
    os.environ["SPARSIFY_DISABLE_TRITON"] = str(int(arguments.device == "cpu"))  # sparsify reads this on import
    import transformers
    from sparsify import SaeConfig, TrainConfig, Trainer

    sequences, separator_id = load_sequences(arguments, arguments.sparsify_tokens)
    batch_sequences = arguments.peer_batch // CONTEXT_LENGTH
    config = TrainConfig(
        SaeConfig(num_latents=arguments.latents, k=arguments.l0),
        batch_size=batch_sequences,
        layers=[arguments.site],
        optimizer="adam",
        lr=arguments.sparsify_lr,
        lr_warmup_steps=int(WARMUP_FRACTION * len(sequences) / batch_sequences),
        exclude_tokens=[separator_id],
        init_seeds=[arguments.seed],
        log_to_wandb=False,
        save_every=sys.maxsize,
        save_dir=str(arguments.out),
    )
    model = transformers.AutoModel.from_pretrained(arguments.model, dtype=get_model_dtype(arguments))
    Trainer(config, [{"input_ids": sequence} for sequence in sequences], model.to(arguments.device)).fit()


def train_saelens(arguments: argparse.Namespace) -> None:
    import datasets
    import sae_lens

    is_gpu = arguments.device != "cpu"
    buffer_sequences = 16 * arguments.peer_batch // CONTEXT_LENGTH
    # SAELens reads ahead to fill its buffer, and to estimate the norm.
    sequences, _ = load_sequences(arguments, arguments.saelens_tokens + 2 * buffer_sequences * CONTEXT_LENGTH)
    step_count = arguments.saelens_tokens // arguments.peer_batch
    sae_config = sae_lens.TopKTrainingSAEConfig(
        d_in=arguments.width, d_sae=arguments.latents, k=arguments.l0, normalize_activations="expected_average_only_in"
    )
    config = sae_lens.LanguageModelSAERunnerConfig(
        sae=sae_config,
        model_name=arguments.model,
        model_class_name="AutoModelForCausalLM",
        model_from_pretrained_kwargs={"dtype": get_model_dtype(arguments)} if is_gpu else {},
        hook_name=arguments.hook,
        dataset_path="local",
        streaming=False,
        context_size=CONTEXT_LENGTH,
        exclude_special_tokens=True,
        training_tokens=arguments.saelens_tokens,
        train_batch_size_tokens=arguments.peer_batch,
        store_batch_size_prompts=256 if is_gpu else 8,
        n_sequences_in_buffer=buffer_sequences,
        n_batches_for_norm_estimate=2,
        lr=arguments.saelens_lr,
        lr_warm_up_steps=int(WARMUP_FRACTION * step_count),
        lr_decay_steps=step_count // 2,
        dead_feature_window=max(1, step_count // 10),
        device=arguments.device,
        autocast=is_gpu,
        autocast_lm=is_gpu,
        seed=arguments.seed,
        logger=sae_lens.LoggingConfig(log_to_wandb=False),
        checkpoint_path=None,
        output_path=None,
        verbose=False,
    )
    dataset = datasets.Dataset.from_dict({"input_ids": sequences.tolist()})
    trained_sae = sae_lens.LanguageModelSAETrainingRunner(config, override_dataset=dataset).run()
    trained_sae.cfg.metadata.model_from_pretrained_kwargs = {}  # A dtype cannot be saved as JSON.
    trained_sae.save_inference_model(arguments.out)


PEER_TRAINERS = {"sparsify": train_sparsify, "saelens": train_saelens}


@torch.no_grad()
def evaluate_sae(output_directory: Path, rows: Tensor) -> dict[str, float]:
    """Return the FVU and the L0 on `rows` of the SAE that a job saved."""
    import sae

    weights_path = min(output_directory.rglob("sae*.safetensors"))
    model = sae.load(weights_path.parent, str(rows.device))
    squared_error = 0.0
    active_count = 0
    for x in rows.split(EVAL_BATCH_SIZE):
        squared_error += (model(x) - x).square().sum().item()
        active_count += int(model.encode(x).count_nonzero())
    variance = (rows - rows.mean(0)).square().sum().item()
    return {"fvu": round(squared_error / variance, 5), "l0": round(active_count / len(rows), 2)}


def run_job(name: str, token_count: int, command: list[Any], directory: Path, rows: Tensor) -> dict[str, Any]:
    """Run `command` with a new `--out` below `directory`. Print and return its time and its held-out metrics."""
    output_directory = directory / f"{name}-{token_count}"
    start_time = time.perf_counter()
    process = subprocess.run([sys.executable, *map(str, command), "--out", output_directory], capture_output=True)
    seconds = time.perf_counter() - start_time
    if process.returncode != 0:
        sys.exit(f"{name} exited with status {process.returncode}:\n{process.stderr.decode()[-3000:]}")
    result = {"job": name, "tokens": token_count, "seconds": round(seconds, 1)} | evaluate_sae(output_directory, rows)
    print(json.dumps(result), flush=True)
    return result


def compare_jobs(arguments: argparse.Namespace, directory: Path) -> None:
    import sae

    held_out = sae.cache(
        arguments.model,
        arguments.site,
        text=arguments.held_out,
        tokens=arguments.eval_tokens,
        shuffle=True,
        device=arguments.device,
        out=directory / "held-out",
        quiet=True,
    )
    rows = held_out[:].to(arguments.device)

    # Our kernels are compiled once per installation, which is not timed.
    warm_up_settings = {"latents": arguments.latents, "l0": arguments.l0, "samples": WARM_UP_SAMPLES, "quiet": True}
    sae.train(held_out, arch="topk", device=arguments.device, out=directory / "warm-up", **warm_up_settings)

    peer_results = []
    for peer in arguments.peers:
        command = [__file__, *sys.argv[1:], "--worker", peer, "--width", held_out.width]
        peer_results.append(run_job(peer, getattr(arguments, f"{peer}_tokens"), command, directory, rows))

    flags = [
        f"--{name}={getattr(arguments, name)}" for name in ("model", "site", "text", "latents", "l0", "seed", "device")
    ]
    results = []
    for token_count in arguments.tokens:
        command = ["-m", "sae", "train", "--stream", "--arch=topk", f"--tokens={token_count}", *flags, *arguments.flags]
        results.append(run_job("sae", token_count, command, directory, rows))
        if all(results[-1]["fvu"] <= peer_result["fvu"] for peer_result in peer_results):
            break

    for peer_result in peer_results:
        seconds = next((result["seconds"] for result in results if result["fvu"] <= peer_result["fvu"]), None)
        time_ratio = None if seconds is None else round(seconds / peer_result["seconds"], 3)
        print(json.dumps({"peer": peer_result["job"], "time_ratio": time_ratio}))


def parse_count(text: str) -> int:
    return int(float(text))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--site", type=int, default=3, help="The block whose output is reconstructed.")
    parser.add_argument("--hook", help="The module path of that block for SAELens. Default: transformer.h.SITE.")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("--held-out", type=Path, required=True)
    parser.add_argument("--eval-tokens", type=parse_count, default=24_576)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--latents", type=int, default=4096)
    parser.add_argument("--l0", type=int, default=32)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--tokens", type=parse_count, nargs="*", default=[48_000, 72_000, 100_000])
    parser.add_argument("--flags", type=str.split, default=[], help='More flags for `sae train`, as --flags="...".')
    parser.add_argument("--peers", nargs="*", choices=PEER_TRAINERS, default=list(PEER_TRAINERS))
    parser.add_argument("--peer-batch", type=int, default=512)
    parser.add_argument("--sparsify-tokens", type=parse_count, default=500_000)
    parser.add_argument("--sparsify-lr", type=float, default=5e-3)
    parser.add_argument("--saelens-tokens", type=parse_count, default=250_000)
    parser.add_argument("--saelens-lr", type=float, default=2e-3)
    parser.add_argument("--worker", choices=PEER_TRAINERS, help=argparse.SUPPRESS)
    parser.add_argument("--width", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    arguments.hook = arguments.hook or f"transformer.h.{arguments.site}"

    if arguments.worker:
        PEER_TRAINERS[arguments.worker](arguments)
        return
    with tempfile.TemporaryDirectory() as directory:
        compare_jobs(arguments, Path(directory))


if __name__ == "__main__":
    main()
