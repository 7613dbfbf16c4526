"""The Markdown tables of the wide benchmark."""

from collections.abc import Iterable, Mapping, Sequence

from equal_quality import Quality
from wide.results import Comparison, JobResult

MIN_RANKED_SECONDS = 0.05
"""Faster rows are omitted from the list of the worst."""
WORST_ROW_COUNT = 5

COLUMNS = ["Job", "Python", "Speed-up", "Peer", "Added MiB, ours / theirs", "Command: time, speed-up, peak MiB"]
QUALITY_COLUMNS = ["Explained variance (L0), ours / theirs", "Steps, ours / theirs"]
LOWER_QUALITY_NOTE = " at lower quality"


def format_report(results: Mapping[str, JobResult]) -> str:
    """Return a table of the jobs that train, a table of the others, and a table of the worst rows."""
    training_rows = []
    other_rows = []
    for name, result in results.items():
        rows = other_rows if result.function.quality is None else training_rows
        rows.append(format_cells(name, result))
    worst_rows = [
        [name, _format_duration(comparison.cost.seconds), _format_speedup(comparison), comparison.peer]
        for name, comparison in list_worst_rows(results)
    ]
    tables = [
        _format_table(COLUMNS + QUALITY_COLUMNS, training_rows),
        _format_table(COLUMNS, other_rows),
        _format_table(
            [f"The worst rows over {_format_duration(MIN_RANKED_SECONDS)}", "Time", *COLUMNS[2:4]], worst_rows
        ),
    ]
    return "\n\n".join(tables)


def format_cells(name: str, result: JobResult) -> list[str]:
    """Return the cells of `COLUMNS` and, for a job that trains, those of `QUALITY_COLUMNS`."""
    function = result.function
    cells = [
        name,
        _format_duration(function.cost.seconds),
        _format_speedup(function),
        function.peer,
        f"{function.cost.mib:,.0f} / {function.peer_cost.mib:,.0f}",
        _format_command(result.command),
    ]
    if function.quality is not None:
        cells.append(f"{_format_quality(function.quality)} / {_format_quality(function.peer_quality)}")
        cells.append(f"{function.step_count} / {function.peer_step_count}")
    return cells


def format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def list_worst_rows(results: Mapping[str, JobResult]) -> list[tuple[str, Comparison]]:
    """Return the functions and commands with the lowest speed-ups, after any that missed their peer's quality."""
    rows = [(name, result.function) for name, result in results.items()]
    rows += [(f"{name} (command)", result.command) for name, result in results.items() if result.command]
    ranked_rows = [(name, comparison) for name, comparison in rows if comparison.cost.seconds > MIN_RANKED_SECONDS]
    return sorted(ranked_rows, key=lambda row: (not row[1].is_quality_lower, row[1].speedup))[:WORST_ROW_COUNT]


def _format_table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([format_row(columns), "|---" * len(columns) + "|", *map(format_row, rows)])


def _format_duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{1e3 * seconds:.3g} ms"


def _format_speedup(comparison: Comparison) -> str:
    text = f"{comparison.speedup:.{1 if comparison.speedup >= 2 else 2}f}x"
    if comparison.is_quality_lower:
        return f"**{text}{LOWER_QUALITY_NOTE}**"
    return f"**{text}**" if comparison.speedup < 1 else text


def _format_command(command: Comparison | None) -> str:
    if command is None:
        return ""
    return f"{_format_duration(command.cost.seconds)}, {_format_speedup(command)}, {command.cost.mib:,.0f}"


def _format_quality(quality: Quality) -> str:
    return f"{quality.explained_variance:.3f} ({quality.l0:.1f})"
