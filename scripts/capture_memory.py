"""Measure the peak memory of `sae cache` on a corpus, on ten times that corpus, and on one 20 MB document.

    python scripts/capture_memory.py --model openai-community/gpt2 --text corpus.jsonl

The model is one block of width 64 with the given model's tokenizer, so that the text and the cache dominate. Each
case runs in its own process, with shuffling on.
"""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from capture_rate import save_tiny_model

from sae.config.schemas import CaptureConfig
from sae.lm.documents import read_documents

MODEL_WIDTH = 64
LARGE_DOCUMENT_CHARACTERS = 20 * 10**6
PEAK_MEMORY_CODE = "import sys, sae.cli; sae.cli.main(sys.argv[1:]); print(open('/proc/self/status').read())"


def iterate_texts(text_path: str, character_count: int) -> Iterator[str]:
    """Yield documents with `character_count` characters in total. A corpus that is too short is repeated."""
    for text in itertools.cycle(read_documents(CaptureConfig(model="", site="", text=text_path))):
        yield text[:character_count]
        character_count -= len(text)
        if character_count <= 0:
            return


def measure_peak_mib(model: str, texts: Iterable[str]) -> int:
    """Cache `texts` in a new process, and return its peak resident memory. This needs Linux."""
    with tempfile.TemporaryDirectory() as directory:
        text_path = Path(directory, "text.jsonl")
        with text_path.open("w", encoding="utf-8") as file:
            file.writelines(json.dumps({"text": text}) + "\n" for text in texts)
        arguments = ["cache", "--model", model, "--site", "wte", "--text", text_path, "--shuffle", "--quiet"]
        command = [sys.executable, "-c", PEAK_MEMORY_CODE, *arguments, "--out", Path(directory, "cache")]
        status = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    # Unlike ru_maxrss, VmHWM does not inherit the peak of the parent process.
    return int(status.partition("VmHWM:")[2].split()[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True)
    parser.add_argument("--text", required=True)
    parser.add_argument("--characters", type=float, default=4e6, help="The size of the smaller corpus.")
    arguments = parser.parse_args()
    character_count = int(arguments.characters)

    cases = {
        "corpus": iterate_texts(arguments.text, character_count),
        "ten_times_the_corpus": iterate_texts(arguments.text, 10 * character_count),
        "one_20_mb_document": ["".join(iterate_texts(arguments.text, LARGE_DOCUMENT_CHARACTERS))],
    }
    with tempfile.TemporaryDirectory() as directory:
        model = save_tiny_model(arguments.model, Path(directory), MODEL_WIDTH)
        print(json.dumps({f"{name}_mib": measure_peak_mib(model, texts) for name, texts in cases.items()}, indent=1))


if __name__ == "__main__":
    main()
