"""Sparse probing on labelled texts. Each text is represented by its mean latents and its mean neurons."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from sae.analysis.hooked_model import HookedModel
from sae.errors import UserError
from sae.evaluation.probing import check_class_counts, compute_probe_metrics
from sae.lm.hooks import eval_mode
from sae.lm.record_readers import READERS_BY_SUFFIX, is_record_file, read_file_records
from sae.utils.console import ConsoleOutput


def load_labelled_texts(
    texts: Any, labels: Sequence[Any] | None, text_column: str, label_column: str
) -> tuple[Sequence[str], list[str]]:
    """Return validated texts and their class names. If `labels` is None, `texts` is a file that has both columns."""
    if labels is None:
        texts, labels = _read_labelled_file(texts, text_column, label_column)
    if not isinstance(texts, Sequence) or len(texts) != len(labels):
        raise UserError(
            f"`texts` is not a sequence of the same length as `labels` ({len(labels):,}).",
            "Pass a list of texts with one label for each, or a file without `labels`.",
        )
    class_names = [str(label).strip() for label in labels]
    check_class_counts(class_names)
    return texts, class_names


@torch.no_grad()
def probe_texts(
    hooked_model: HookedModel, texts: Sequence[str], class_names: list[str], console: ConsoleOutput
) -> dict[str, Any]:
    """Average the latents and the SAE's inputs over the tokens of each text, and return the probe metrics."""
    mean_latents = []
    mean_neurons = []
    with eval_mode(hooked_model.lm), console.progress_bar("Probing", len(texts), "texts") as progress_bar:
        for text in texts:
            x, _ = hooked_model.capture_text(text)
            latent_means = hooked_model.sae.encode_sparse(x).sum_by_latent() / len(x)
            mean_latents.append(latent_means.float().cpu().to_sparse())
            mean_neurons.append(x.float().mean(0).cpu())
            progress_bar.advance(1)
    return compute_probe_metrics(torch.stack(mean_latents), torch.stack(mean_neurons), class_names)


def _read_labelled_file(filename: Any, text_column: str, label_column: str) -> tuple[list[str], list[Any]]:
    if not (isinstance(filename, str | Path) and is_record_file(Path(filename))):
        raise UserError("The texts have no labels.", f"Pass a file that ends in one of {', '.join(READERS_BY_SUFFIX)}.")
    path = Path(filename).expanduser()
    records = list(read_file_records(path))
    for record_number, record in enumerate(records, 1):
        for column in (text_column, label_column):
            if record.get(column) is None or not str(record[column]).strip():
                raise UserError(
                    f"Record {record_number:,} of {path} has no value for {column!r}. "
                    f"Its columns are {', '.join(map(str, record))}.",
                    "Add the value, or set --column and --label-column.",
                )
    texts = [str(record[text_column]) for record in records]
    labels = [record[label_column] for record in records]
    return texts, labels
