"""Stored intermediate results, so that an interrupted study resumes where it stopped."""

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from sae.utils.filesystem import atomic_write


def load_or_compute(path: Path, compute: Callable[[], Any]) -> Any:
    """Return the value stored at `path`, a `.json` or `.pt` file. If there is none, store `compute()` first."""
    is_json = path.suffix == ".json"
    if not path.exists():
        print(f"Computing {path}", file=sys.stderr, flush=True)
        path.parent.mkdir(parents=True, exist_ok=True)
        value = compute()
        with atomic_write(path) as temporary_path:
            if is_json:
                temporary_path.write_text(json.dumps(value), encoding="utf-8")
            else:
                torch.save(value, temporary_path)
    return json.loads(path.read_text(encoding="utf-8")) if is_json else torch.load(path)
