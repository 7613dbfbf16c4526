"""The metrics of a run's "validation" records: the SAE on some of the held-out rows, during training."""

import math

import torch
from torch import Tensor

from sae.data.shuffle_buffer import ShuffleBuffer
from sae.evaluation.reconstruction import EVAL_BATCH_SIZE
from sae.training.batch_metrics import compute_batch_metrics
from sae.training.trainer import Trainer
from sae.utils.device import training_context
from sae.utils.json_io import JsonDict

SAMPLES_PER_VALIDATION_ROW = 256
"""The ten validations of a run then encode at most 4% as many rows as it trains on."""
MIN_VALIDATION_ROWS = 256
MAX_VALIDATION_ROWS = 4096


class Validator:
    """Evaluates the trainers of one buffer. Create it before the batches are opened, which starts a reading thread."""

    def __init__(self, buffer: ShuffleBuffer, total_samples: int) -> None:
        self._buffer = buffer
        row_count = min(MAX_VALIDATION_ROWS, max(MIN_VALIDATION_ROWS, total_samples // SAMPLES_PER_VALIDATION_ROW))
        self._stride = math.ceil(buffer.eval_row_count / row_count)
        # A stream's held-out rows change as it is read, so only a dataset's are kept.
        self._dataset_rows = None if buffer.is_streaming else self._read_rows()

    @torch.no_grad()
    def compute_metrics(self, trainer: Trainer) -> JsonDict | None:
        """Return the metrics of the ordinary rows, or None if there is no such row. Every rank must call this."""
        rows = self._read_rows() if self._dataset_rows is None else self._dataset_rows
        with training_context(trainer.device):
            ordinary_rows = trainer.normalizer(rows)
            if len(ordinary_rows) == 0:
                return None
            x, target = trainer.model.layout.split(ordinary_rows)
            codes, x_hat = trainer.model.run(x)
            metrics = compute_batch_metrics(target, x_hat - target, trainer.normalizer)
            metrics["l0"] = codes.values.count_nonzero() / len(x)
            return {name: value.item() for name, value in metrics.items()} | {"rows": len(x)}

    def _read_rows(self) -> Tensor:
        """Return evenly spaced held-out rows, [rows, columns], on the CPU."""
        batches = self._buffer.iterate_eval_batches(EVAL_BATCH_SIZE)
        # The copy lets each batch be freed.
        return torch.cat([batch[:: self._stride].clone() for batch in batches])
