"""Markdown tables of the study's results."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.stats

Results = dict[str, dict[str, Any]]
"""The metrics of each SAE by its label. A list has one value for each sequence, dataset or letter."""

VALIDATION_COLUMNS = {
    "l0": ("L0", ".1f"),
    "explained_variance": ("Explained variance", ".4f"),
    "dead_fraction": ("Dead", ".1%"),
}
RESULT_COLUMNS = {
    "l0": ("L0", ".1f"),
    "explained_variance": ("Explained variance", ".4f"),
    "ce_increase": ("`ce_increase`", ".3f"),
    "accuracy_1": ("Probing, k = 1", ".3f"),
    "accuracy_5": ("Probing, k = 5", ".3f"),
    "absorption_fraction": ("Absorption", ".3f"),
    "full_absorption": ("Full absorption", ".3f"),
    "main_latent_f1": ("Main latents' F1", ".3f"),
    "cpu_seconds": ("CPU seconds", ".0f"),
}
PAIRED_METRICS = ("ce_increase", "accuracy_1", "accuracy_5", "absorption_fraction", "full_absorption")


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def format_means(results: Results, columns: dict[str, tuple[str, str]]) -> str:
    """Return a table of each SAE's means. `columns` maps a metric to its title and format specification."""
    rows = [
        [label, *(format(np.mean(metrics[name]), specification) for name, (_, specification) in columns.items())]
        for label, metrics in results.items()
    ]
    return format_table(["SAE", *(title for title, _ in columns.values())], rows)


def format_differences(results: Results, reference_labels: Sequence[str]) -> str:
    """Return a table of the paired differences from the mean of the reference SAEs, with standard errors."""
    rows = []
    for label, metrics in results.items():
        if label in reference_labels:
            continue
        cells = [label]
        for name in PAIRED_METRICS:
            reference = np.mean([results[reference_label][name] for reference_label in reference_labels], axis=0)
            differences = metrics[name] - reference
            cells.append(f"{differences.mean():+.3f} ± {scipy.stats.sem(differences):.3f}")
        rows.append(cells)
    return format_table(["SAE", *(RESULT_COLUMNS[name][0] for name in PAIRED_METRICS)], rows)
