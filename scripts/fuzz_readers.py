"""Corrupt every kind of file that the package reads, and check that each loads correctly or raises `UserError`.

    python scripts/fuzz_readers.py [CASES] [SEED] [DIRECTORIES OF OTHER FRAMEWORKS' SAES…]

Exceeding the timeout of a case or the memory limit also counts as a fault. Linux only.
"""

import argparse
import json
import random
import re
import resource
import shutil
import signal
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

import sae
from sae.config.user_settings import load_user_settings
from sae.models import L1, TopK
from sae.runs.run_spec import build_run_spec

SAMPLES_DIRECTORY = Path(__file__).parent.parent / "tests/compatibility/samples"
CASE_TIMEOUT_SECONDS = 20
MAX_ADDED_BYTES = 2**31
"""The address space that all cases together may add to that of the process."""
BINARY_SUFFIXES = (".pt", ".npy", ".npz")
CORRUPTIBLE_SUFFIXES = (".json", ".toml", ".safetensors", *BINARY_SUFFIXES)
SAFETENSORS_LENGTH_BYTES = 8
"""A safetensors file starts with the length of its JSON header."""
EDGE_VALUES = [
    *(None, True, 0, -1, 1, 7, 0.5, 10**12, 10**30, 1e308, float("nan")),
    *("", "x", "..", "\0"),
    *([], [0], [[]], {}, {"a": 1}, [10**12, 10**12], [-1, 9]),
    "9" * 5000,
]


class CaseTimeout(BaseException):
    """Not an `Exception`, so that no reader translates it into a `UserError`."""


@dataclass(frozen=True)
class FuzzTarget:
    path: Path
    """A valid file or directory."""
    load_and_use: Callable[[Path], Tensor]
    """Opens a copy of `path`, and returns a result that depends on its contents."""
    is_checksummed: bool = False
    """If true, a corrupted copy that loads must give the original result."""


def mutate_json(value: Any, rng: random.Random) -> Any:
    """Return a copy of `value` with one nested value replaced or removed. JSON inside a string counts as nested."""
    if isinstance(value, str) and value.startswith("{"):
        return json.dumps(mutate_json(json.loads(value), rng))
    has_children = isinstance(value, dict | list) and len(value) > 0
    if not has_children or rng.random() < 0.1:
        return rng.choice(EDGE_VALUES)

    mutated = value.copy()
    key = rng.choice(range(len(value)) if isinstance(value, list) else list(value))
    if "__metadata__" in value and rng.random() < 0.8:
        key = "__metadata__"
    if rng.random() < 0.15:
        del mutated[key]
    else:
        mutated[key] = mutate_json(value[key], rng)
    return mutated


def corrupt_file(path: Path, rng: random.Random) -> bool:
    """Corrupt `path` in place, and return whether the result may be a valid file that holds other values."""
    content = path.read_bytes()
    offset = rng.randrange(len(content))
    draw = rng.random()
    if draw < 0.1:
        path.write_bytes(content[:offset])
        return False
    if draw < 0.12:
        path.write_bytes(b"[" * 100_000)
        return False

    if draw < 0.4 or path.suffix in BINARY_SUFFIXES:
        corrupted = bytearray(content)
        # Two thirds of the changes are near the start, where the headers are.
        offset %= rng.choice([8, 200, len(content)])
        corrupted[offset] ^= rng.randrange(1, 256)
    elif path.suffix == ".json":
        corrupted = json.dumps(mutate_json(json.loads(content), rng)).encode()
    elif path.suffix == ".toml":
        lines = content.decode().splitlines()
        line_index = offset % len(lines)
        lines[line_index] = re.sub("=.*", lambda _: f"= {json.dumps(rng.choice(EDGE_VALUES))}", lines[line_index])
        corrupted = "\n".join(lines).encode()
    else:
        header_end = SAFETENSORS_LENGTH_BYTES + int.from_bytes(content[:SAFETENSORS_LENGTH_BYTES], "little")
        header = json.loads(content[SAFETENSORS_LENGTH_BYTES:header_end])
        header_bytes = json.dumps(mutate_json(header, rng)).encode()
        corrupted = len(header_bytes).to_bytes(SAFETENSORS_LENGTH_BYTES, "little") + header_bytes + content[header_end:]
    path.write_bytes(corrupted)
    return True


def use_sae(path: Path) -> Tensor:
    model = sae.load(path)
    activations = torch.randn(9, sum(model.layout.sites), generator=torch.Generator().manual_seed(0))
    sae.evaluate(model, activations)
    x, _ = model.layout.split(activations)
    return model(x)


def use_dataset(path: Path) -> Tensor:
    dataset = sae.open_activations(path)
    if dataset.tokens:
        dataset.tokens.read_tokens(np.arange(1))
    if not dataset.truth:
        sae.evaluate(L1(dataset.layout, 2), dataset, rows=2)
    return dataset[:300]


def use_config(path: Path) -> Tensor:
    spec = build_run_spec(load_user_settings(path))
    return torch.tensor(spec.configs[0].seed)


def create_targets(scratch_directory: Path, external_saes: list[Path]) -> Iterator[FuzzTarget]:
    """Yield a target for each file format. Those without a stored sample are written to `scratch_directory`."""
    for export_format in ("saelens", "sparsify"):
        model = TopK(8, 16, l0=2)
        model.origin = {"model": "a/b", "site": "blocks.1.hook_resid_pre", "context": 16}
        export_path = sae.export(model, export_format, scratch_directory / export_format)
        yield FuzzTarget(export_path, use_sae)

    run = sae.train(torch.randn(50, 4), samples=10, out=scratch_directory / "run", report=False, quiet=True)
    yield FuzzTarget(run.folder / "config.toml", use_config)

    for name in ("v1/sae.safetensors", "v2/topk.safetensors", "v2/matryoshka.safetensors", "v3/sae.safetensors"):
        yield FuzzTarget(SAMPLES_DIRECTORY / name, use_sae)
    for name in ("v1/cache", "v2/cache", "v3/world.toml", "toy-v1"):
        yield FuzzTarget(SAMPLES_DIRECTORY / name, use_dataset)

    np.save(scratch_directory / "rows.npy", np.ones((9, 4), np.float32))
    yield FuzzTarget(scratch_directory / "rows.npy", use_dataset)
    torch.save(torch.ones(9, 4), scratch_directory / "rows.pt")
    yield FuzzTarget(scratch_directory / "rows.pt", use_dataset)

    for path in external_saes:
        yield FuzzTarget(path, use_sae)

    yield FuzzTarget(SAMPLES_DIRECTORY / "v5/sae.safetensors", use_sae, is_checksummed=True)
    yield FuzzTarget(SAMPLES_DIRECTORY / "v5/run/checkpoints/step-000000044", use_sae, is_checksummed=True)
    yield FuzzTarget(SAMPLES_DIRECTORY / "v5/cache", use_dataset, is_checksummed=True)


def run_case(target: FuzzTarget, expected: Tensor, rng: random.Random) -> None:
    """Corrupt one file in a copy of `target`, and use the copy. Raises `AssertionError` if the result is wrong."""
    with tempfile.TemporaryDirectory() as case_directory:
        copy_path = Path(case_directory, target.path.name)
        copy_function = shutil.copytree if target.path.is_dir() else shutil.copy
        copy_function(target.path, copy_path)
        candidates = sorted(path for path in Path(case_directory).rglob("*") if path.suffix in CORRUPTIBLE_SUFFIXES)
        corrupted_path = rng.choice(candidates)
        may_hold_other_values = corrupt_file(corrupted_path, rng)

        signal.alarm(CASE_TIMEOUT_SECONDS)
        try:
            actual = target.load_and_use(copy_path)
        finally:
            signal.alarm(0)

    # A truncated TOML file can still be valid.
    must_match = (target.is_checksummed or not may_hold_other_values) and corrupted_path.suffix != ".toml"
    if must_match:
        assert torch.equal(actual, expected), f"the corrupted {corrupted_path.name} loaded and gave a wrong result"


def is_clean_rejection(error: BaseException) -> bool:
    """Return whether `error` is a `UserError` that was not caused by reaching the memory limit."""
    is_out_of_memory = re.search("allocate|MemoryError", f"{error} {error.__cause__!r}")
    return isinstance(error, sae.UserError) and not is_out_of_memory


def limit_address_space() -> None:
    page_count = int(Path("/proc/self/statm").read_text().split()[0])
    max_bytes = page_count * resource.getpagesize() + MAX_ADDED_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))


def raise_timeout(*_: object) -> None:
    raise CaseTimeout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="?", type=int, default=3000)
    parser.add_argument("seed", nargs="?", default="0")
    parser.add_argument("external_saes", nargs="*", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    signal.signal(signal.SIGALRM, raise_timeout)

    outcome_counts: Counter[str] = Counter()
    first_fault_by_location: dict[str, str] = {}
    with tempfile.TemporaryDirectory() as scratch_directory:
        targets = list(create_targets(Path(scratch_directory), args.external_saes))
        expected_results = [target.load_and_use(target.path) for target in targets]
        limit_address_space()
        for case_index in range(args.cases):
            target_index = case_index % len(targets)
            target = targets[target_index]
            try:
                run_case(target, expected_results[target_index], random.Random(f"{args.seed} {case_index}"))
                outcome_counts["loaded"] += 1
            except (Exception, CaseTimeout) as error:
                if is_clean_rejection(error):
                    outcome_counts["rejected"] += 1
                    continue
                outcome_counts["faults"] += 1
                frame = traceback.extract_tb(error.__traceback__)[-1]
                description = f"case {case_index}, {target.path}: {error!r:.200}"
                first_fault_by_location.setdefault(f"{frame.filename}:{frame.lineno}", description)

    print(", ".join(f"{outcome_counts[outcome]} {outcome}" for outcome in ("loaded", "rejected", "faults")))
    if first_fault_by_location:
        sys.exit("\n".join(f"{location}: {fault}" for location, fault in first_fault_by_location.items()))


if __name__ == "__main__":
    main()
