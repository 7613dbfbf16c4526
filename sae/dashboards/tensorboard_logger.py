"""Logging to TensorBoard event files."""

import json
from pathlib import Path

import numpy as np

from sae.dashboards.loggers import Histogram, flatten_record
from sae.utils.json_io import JsonDict

TENSORBOARD_DIRECTORY = "tensorboard"
FLUSH_INTERVAL_SECONDS = 10


class TensorBoardLogger:
    """Writes event files under `run_directory`. Existing events after `completed_steps` are purged on resume."""

    def __init__(self, run_directory: Path, config: JsonDict, completed_steps: int = 0) -> None:
        from torch.utils.tensorboard import SummaryWriter

        log_directory = run_directory / TENSORBOARD_DIRECTORY
        purge_step = completed_steps + 1 if log_directory.exists() else None
        self.writer = SummaryWriter(str(log_directory), purge_step=purge_step, flush_secs=FLUSH_INTERVAL_SECONDS)
        # TensorBoard renders text as Markdown. The indentation makes it a code block.
        self.writer.add_text("config", f"    {json.dumps(config)}", global_step=0)

    def log(self, record: JsonDict) -> None:
        for name, value in flatten_record(record).items():
            if isinstance(value, Histogram):
                self._log_histogram(name, value, record["step"])
            else:
                self.writer.add_scalar(name, value, record["step"])

    def finish(self, sae_path: Path | None) -> None:
        self.writer.close()

    def _log_histogram(self, name: str, histogram: Histogram, step: int) -> None:
        counts, edges = histogram
        midpoints = np.convolve(edges, [0.5, 0.5], "valid")
        self.writer.add_histogram_raw(
            name,
            min=edges[0],
            max=edges[-1],
            num=sum(counts),
            sum=midpoints @ counts,
            sum_squares=midpoints**2 @ counts,
            bucket_limits=edges[1:],
            bucket_counts=counts,
            global_step=step,
        )
