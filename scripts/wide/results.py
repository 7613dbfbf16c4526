"""The result of one row of the wide benchmark, and the JSON Lines file that stores the results."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

from equal_quality import Quality


@dataclass(frozen=True)
class Cost:
    seconds: float
    mib: float
    """The peak memory that a call adds, or the peak memory of a process."""


@dataclass(frozen=True)
class Comparison:
    """`sae` and one peer on the same job. The qualities and the step counts are those of training jobs."""

    peer: str
    cost: Cost
    peer_cost: Cost
    quality: Quality | None = None
    peer_quality: Quality | None = None
    step_count: int | None = None
    peer_step_count: int | None = None

    @property
    def speedup(self) -> float:
        return self.peer_cost.seconds / self.cost.seconds

    @property
    def is_quality_lower(self) -> bool:
        return self.quality is not None and not self.quality.matches(self.peer_quality)


@dataclass(frozen=True)
class JobResult:
    functions: list[Comparison]
    """The Python function of `sae` beside each peer."""
    command: Comparison | None = None
    """The `sae` command beside the peer whose imports plus work take the least time."""

    @property
    def function(self) -> Comparison:
        """The comparison that is least favourable to `sae`."""
        return min(self.functions, key=lambda comparison: (not comparison.is_quality_lower, comparison.speedup))


def append_result(path: Path, name: str, result: JobResult, elapsed_seconds: float) -> None:
    """Append the row `name`. `elapsed_seconds` includes its setup and all its measurements."""
    with path.open("a", encoding="utf-8") as file:
        print(json.dumps({"name": name, "elapsed_seconds": elapsed_seconds} | asdict(result)), file=file)


def read_results(path: Path) -> dict[str, JobResult]:
    """Return the latest result of each row in `path`, by name. A missing file has none."""
    lines = path.read_text(encoding="utf-8").splitlines() if path.exists() else []
    results = {}
    for record in map(json.loads, lines):
        functions = [_parse_comparison(fields) for fields in record["functions"]]
        results[record["name"]] = JobResult(functions, record["command"] and _parse_comparison(record["command"]))
    return results


def _parse_comparison(fields: dict) -> Comparison:
    costs = {name: Cost(**fields[name]) for name in ("cost", "peer_cost")}
    qualities = {name: Quality(**fields[name]) for name in ("quality", "peer_quality") if fields[name]}
    return Comparison(**fields | costs | qualities)
