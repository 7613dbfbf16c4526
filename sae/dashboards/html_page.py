"""Assembles the files in `page/` and a report's data into one HTML file that works offline.

All user-supplied text is inside the embedded JSON, and the scripts insert it only as text nodes.
"""

import base64
import gzip
import hashlib
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Any

import numpy as np

from sae.errors import UserError
from sae.utils.filesystem import write_bytes_atomic
from sae.utils.json_io import to_strict_json

REPORT_FILENAME = "report.html"
SCRIPT_FILENAMES = ("elements.js", "charts.js", "browser.js", "comparison.js", "report.js")
"""Concatenated in this order into one module."""
GZIP_LEVEL = 3

# Both markers are searched for in reports that earlier releases wrote, and must not change.
GENERATOR_MARKER = b'<meta name="generator" content="sae">'
BROWSER_MARKER = b'"browser":{'
GENERATOR_SEARCH_BYTES = 400


def check_report_path(path: Path) -> None:
    """Raise a UserError unless `path` is unused or is an earlier report, which may be overwritten."""
    if path.is_dir():
        raise UserError(f"{path} is a directory.", f"Pass a file name to --out, such as {path / REPORT_FILENAME}.")
    if not path.exists():
        return
    with path.open("rb") as file:
        header = file.read(GENERATOR_SEARCH_BYTES)
    if GENERATOR_MARKER not in header:
        raise UserError(f"{path} already exists and is not a report.", "Pass a new file name to --out.")


def has_latent_browser(path: Path) -> bool:
    """Return whether `path` is a report with examples of each latent."""
    return path.exists() and BROWSER_MARKER in path.read_bytes()


def write_page(path: Path, contents: Mapping[str, Any], arrays: Mapping[str, np.ndarray] | None = None) -> None:
    """Write a report to `path`. The scripts receive `contents` as JSON, and each array as a flat typed array."""
    check_report_path(path)
    encoded_arrays = {name: _encode_array(array) for name, array in (arrays or {}).items()}
    data = to_strict_json({**contents, "arrays": encoded_arrays}, separators=(",", ":"))
    # An unescaped "</script>" in the text would end the element that holds the JSON.
    data = data.replace("<", "\\u003c")

    script = "".join(_read_asset(filename) for filename in SCRIPT_FILENAMES)
    # The Content-Security-Policy allows only the script with this digest.
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = Template(_read_asset("page.html"))
    page = template.substitute(style=_read_asset("page.css"), script=script, digest=digest, data=data)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_bytes_atomic(path, page.encode())


def _encode_array(array: np.ndarray) -> list[str]:
    """Return `[dtype, base64 of the gzipped bytes]`, the input of `decodeArray` in browser.js."""
    compressed = gzip.compress(array.tobytes(), GZIP_LEVEL, mtime=0)
    return [array.dtype.name, base64.b64encode(compressed).decode()]


def _read_asset(filename: str) -> str:
    return (files("sae.dashboards") / "page" / filename).read_text(encoding="utf-8")
