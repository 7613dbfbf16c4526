"""Formatting of metrics as plain text."""

import io
from collections.abc import Sequence
from textwrap import indent
from typing import Any

SECTION_KEYS = (
    "kernel_errors",
    "kernel_microseconds",
    "before_unshrinking",
    "verdicts",
    "features",
    "splits",
    "latents",
    "polytopes",
    "cells",
    "measured",
    "classes",
)
"""The metrics that are printed as titled sections, in this order, when their value is a list or a dictionary."""
SELF_LABELED_SECTIONS = ("splits", "classes")
"""The sections whose records identify themselves, and so need no index column."""
MEMBER_COLUMNS = ("explained_variance", "l0", "dead_fraction", "shrinkage")

MIN_METRIC_NAME_WIDTH = 21
MIN_SECTION_NAME_WIDTH = 27
HISTOGRAM_BAR_WIDTH = 30
UNLIMITED_CONSOLE_WIDTH = 10**6
"""Tables are never wrapped or truncated, so that each record is one line for tools such as grep."""


def format_metrics(metrics: dict[str, Any]) -> str:
    """Format the result of a command: scalar metrics, then sections, then the firing rate histogram."""
    run_records = metrics.get("runs") or metrics.get("models")
    if run_records:
        return _format_records(run_records)

    sections = {name: metrics[name] for name in SECTION_KEYS if isinstance(metrics.get(name), dict | list)}
    scalars = {name: value for name, value in metrics.items() if name not in sections and not isinstance(value, dict)}
    paragraphs = [_format_mapping(scalars, MIN_METRIC_NAME_WIDTH)]
    if "members" in metrics:
        paragraphs.append(_format_members(metrics["members"]))
    for name, section in sections.items():
        paragraphs.append(f"{name}\n{_format_section(name, section)}")
    if metrics.get("firing_rate_histogram"):
        paragraphs.append(_format_histogram(metrics["firing_rate_histogram"]))
    return "\n\n".join(paragraphs)


def _format_members(metrics_by_name: dict[str, dict[str, Any]]) -> str:
    """Format one row of `MEMBER_COLUMNS` for each member of a set."""
    records = [
        {"site": name} | {column: metrics[column] for column in MEMBER_COLUMNS}
        for name, metrics in metrics_by_name.items()
    ]
    return _format_records(records)


def _format_section(name: str, section: Any) -> str:
    if name == "latents":
        # Per-latent metrics are stored as columns.
        section = [dict(zip(section, row, strict=True)) for row in zip(*section.values(), strict=True)]
    if isinstance(section, dict):
        return indent(_format_mapping(section, MIN_SECTION_NAME_WIDTH), "  ")
    if name in SELF_LABELED_SECTIONS:
        return _format_records(section)
    return _format_records([{"number": str(index)} | record for index, record in enumerate(section)])


def _format_mapping(values: dict[str, Any], min_name_width: int) -> str:
    names = [name.ljust(min_name_width) for name in values]
    formatted_values = [format_value(value) for value in values.values()]
    return _render_table([names, formatted_values], column_gap=1)


def _format_records(records: list[dict[str, Any]]) -> str:
    """Format a table with one row per record and one column per key of any record."""
    headers = dict.fromkeys(key for record in records for key in record)
    columns = [[header, *(format_value(record.get(header, "")) for record in records)] for header in headers]
    return _render_table(columns, column_gap=2)


def _render_table(columns: Sequence[Sequence[str]], column_gap: int) -> str:
    """Align `columns`, which are lists of cells of equal length, with `column_gap` spaces between them."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, column_gap))
    # rich takes time per cell, and --details prints a row per latent. Each column is therefore one multi-line cell.
    table.add_row(*(Text("\n".join(" ".join(cell.splitlines()) for cell in column)) for column in columns))
    output = io.StringIO()
    Console(file=output, width=UNLIMITED_CONSOLE_WIDTH, color_system=None, force_jupyter=False).print(table)
    return "\n".join(line.rstrip() for line in output.getvalue().splitlines())


def _format_histogram(histogram: dict[str, Any]) -> str:
    """Format the bins from the first nonempty one to the last as a bar chart."""
    edges = histogram["log10_edges"]
    counts = histogram["latents"]
    nonempty_bins = [index for index, count in enumerate(counts) if count > 0]
    lines = ["live latents by log10 firing rate"]
    if nonempty_bins:
        for index in range(nonempty_bins[0], nonempty_bins[-1] + 1):
            bar = "#" * round(HISTOGRAM_BAR_WIDTH * counts[index] / max(counts))
            lines.append(f"{edges[index]:5.1f} to {edges[index + 1]:4.1f} {counts[index]:8,} {bar}")
    return "\n".join(lines)


def format_value(value: Any) -> str:
    """Format a metric, or a list or dictionary of metrics, on one line."""
    if value is None:
        return "undefined"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int):
        return f"{value:,}"
    if isinstance(value, float):
        return _format_float(value)
    if isinstance(value, dict):
        return ", ".join(f"{name}: {format_value(item)}" for name, item in value.items())
    if isinstance(value, list):
        # Integers in a list get no thousands separator, which would look like the list's separator.
        return ", ".join(_format_float(item) if isinstance(item, float) else str(item) for item in value)
    return str(value)


def _format_float(value: float) -> str:
    if 1e3 <= value < 1e9:
        return f"{value:,.0f}"
    if 0.9999 < value < 1:
        return f"{value:.6g}"  # Four digits would round it to 1.
    return f"{value:.4g}"
