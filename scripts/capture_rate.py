"""Compare the rate of `sae cache` with that of the tokenizer and of the bare forward pass.

    python scripts/capture_rate.py --model openai-community/gpt2 --text corpus.jsonl --tiny
    python scripts/capture_rate.py --model openai-community/gpt2 --text corpus.jsonl --site 6 --device cuda

`--tiny` keeps the tokenizer, and replaces the model by one block of width 8, so that the host code dominates. The bare
forward pass runs the same blocks in the same dtype on packed sequences, at the fastest of several batch sizes. The time
of `sae cache` includes loading the model, reading the text and writing the cache, but not Python's imports.
"""

import argparse
import json
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch
import transformers

import sae
from sae.config.schemas import DEFAULT_CONTEXT_LENGTH, CaptureConfig
from sae.lm.documents import read_documents
from sae.lm.hook_points import resolve_hook_point
from sae.lm.hooks import run_until_hook_points

BATCH_SIZES = (8, 64, 256)
TOKENIZER_BATCH_SIZE = 256


def save_tiny_model(tokenizer_name: str, directory: Path, width: int = 8) -> str:
    """Save a random one-block GPT-2 with the given tokenizer, and return its directory."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_name)
    config = transformers.GPT2Config(vocab_size=len(tokenizer), n_embd=width, n_layer=1, n_head=1)
    transformers.AutoModel.from_config(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return str(directory)


def measure_tokenizer(config: CaptureConfig, clock: Callable[[], float]) -> tuple[torch.Tensor, float]:
    """Return the ids of the first `config.tokens` tokens as packed sequences, and the tokens per second."""
    backend = transformers.AutoTokenizer.from_pretrained(config.model).backend_tokenizer
    documents = read_documents(config)
    token_ids: list[int] = []
    seconds = 0.0
    while len(token_ids) < config.tokens:
        texts = [text for _, text in zip(range(TOKENIZER_BATCH_SIZE), documents, strict=False)]
        if not texts:
            break
        start = clock()
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
        seconds += clock() - start
        for encoding in encodings:
            token_ids += encoding.ids
    sequence_count = min(len(token_ids), config.tokens) // DEFAULT_CONTEXT_LENGTH
    sequences = torch.tensor(token_ids[: sequence_count * DEFAULT_CONTEXT_LENGTH]).view(sequence_count, -1)
    return sequences, len(token_ids) / seconds


@torch.inference_mode()
def measure_forward_pass(
    config: CaptureConfig, sequences: torch.Tensor, device: torch.device, clock: Callable[[], float]
) -> float:
    """Return the tokens per second of the unmodified Hugging Face model, run as far as the site."""
    dtype = torch.float32 if device.type == "cpu" else torch.bfloat16
    model = transformers.AutoModel.from_pretrained(config.model, dtype=dtype).to(device).eval()
    hook_points = [resolve_hook_point(model, config.site[0])]
    # Together, the batch sizes take about as long as one pass over all sequences.
    sample = sequences[: len(sequences) // len(BATCH_SIZES)].to(device)
    rates = []
    for batch_size in BATCH_SIZES:
        batches = sample.split(batch_size)
        run_until_hook_points(model, hook_points, input_ids=batches[0], use_cache=False)
        start = clock()
        for batch in batches:
            run_until_hook_points(model, hook_points, input_ids=batch, use_cache=False)
        rates.append(sample.numel() / (clock() - start))
    return max(rates)


def measure_cache(config: CaptureConfig, directory: Path, device: torch.device, clock: Callable[[], float]) -> float:
    """Return the rows per second of `sae.cache`."""
    settings = {"text": config.text, "compile": config.compile, "device": str(device), "quiet": True}
    sae.cache(config.model, config.site, tokens=DEFAULT_CONTEXT_LENGTH, out=directory / "warm-up", **settings)
    start = clock()
    cache = sae.cache(config.model, config.site, tokens=config.tokens, out=directory / "cache", **settings)
    return len(cache) / (clock() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", required=True, nargs="+")
    parser.add_argument("--site", default="0")
    parser.add_argument("--tokens", type=float, default=5e6)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--tiny", action="store_true", help="Use a model that costs almost nothing.")
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction)
    parser.add_argument("--cpu-time", action="store_true", help="Measure CPU time, for a machine that is busy.")
    arguments = parser.parse_args()
    device = arguments.device
    transformers.logging.disable_progress_bar()

    def read_clock() -> float:
        if device.type != "cpu":
            torch.accelerator.synchronize()
        return time.process_time() if arguments.cpu_time else time.perf_counter()

    with tempfile.TemporaryDirectory() as directory_name:
        directory = Path(directory_name)
        model = save_tiny_model(arguments.model, directory / "model") if arguments.tiny else arguments.model
        config = CaptureConfig(
            model=model, site=arguments.site, text=arguments.text, tokens=arguments.tokens, compile=arguments.compile
        )
        sequences, tokenizer_rate = measure_tokenizer(config, read_clock)
        forward_rate = measure_forward_pass(config, sequences, device, read_clock)
        cache_rate = measure_cache(config, directory, device, read_clock)

    combined_rate = 1 / (1 / tokenizer_rate + 1 / forward_rate)
    results = {
        "tokenizer_tokens_per_second": round(tokenizer_rate),
        "forward_tokens_per_second": round(forward_rate),
        "cache_rows_per_second": round(cache_rate),
        "fraction_of_tokenizer_plus_forward": round(cache_rate / combined_rate, 3),
        "fraction_of_forward": round(cache_rate / forward_rate, 3),
    }
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
