"""The metrics file that `sae toy` and `sae circuits` write to their output directory."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from sae.config.fields import Settings
from sae.data.synthetic.toy_model import TOY_METRICS_FILE
from sae.utils.filesystem import write_bytes_atomic

METRICS_FORMAT_VERSION = 1


def write_experiment_metrics(output_directory: Path, config: Settings, metrics: dict[str, Any]) -> None:
    """Write `metrics` and the settings that produced them."""
    record = {"format": METRICS_FORMAT_VERSION, "settings": asdict(config), **metrics}
    write_bytes_atomic(output_directory / TOY_METRICS_FILE, json.dumps(record, default=str).encode())
