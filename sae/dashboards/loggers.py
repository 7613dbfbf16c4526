"""The interface of metric loggers, and a group that isolates their failures from training."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from sae.errors import summarize_error
from sae.utils.json_io import JsonDict


class Logger(Protocol):
    def log(self, record: JsonDict) -> None:
        """Write one record, which has the keys `event`, `step` and `samples` and that event's metrics."""

    def finish(self, sae_path: Path | None) -> None:
        """Close the logger. `sae_path` is the saved SAE or a set's directory, or None if the run failed."""


class Histogram(NamedTuple):
    counts: list[int]
    edges: list[float]


def flatten_record(record: JsonDict) -> dict[str, float | Histogram]:
    """Return `samples` and the numeric fields of `record`, with names such as `eval/verdicts/found`."""
    metrics = {name: value for name, value in record.items() if name not in ("step", "samples")}
    return {"samples": record["samples"], **dict(_flatten_value(record["event"], metrics))}


def _flatten_value(name: str, value: Any) -> Iterator[tuple[str, float | Histogram]]:
    if isinstance(value, int | float):
        yield name, value
    elif isinstance(value, dict) and "log10_edges" in value:
        yield name, Histogram(value["latents"], value["log10_edges"])
    elif isinstance(value, dict | list):
        children = value.items() if isinstance(value, dict) else enumerate(value)
        for key, child in children:
            yield from _flatten_value(f"{name}/{key}", child)


class LoggerGroup:
    """Forwards records to several loggers. One that raises is disabled with a warning, and training continues.

    Args:
        factories: A constructor for each logger, by name. If a constructor raises ImportError, the warning
            suggests installing the package of that name.
        warn: Called once for each logger that fails.
    """

    def __init__(self, factories: Mapping[str, Callable[[], Logger]], warn: Callable[[str], None]) -> None:
        self.failed_names: set[str] = set()
        self._warn = warn
        self._loggers: dict[str, Logger] = {}
        for name, create_logger in factories.items():
            with self._disable_on_error(name):
                self._loggers[name] = create_logger()

    def log(self, record: JsonDict) -> None:
        for name, logger in self._loggers.items():
            if name not in self.failed_names:
                with self._disable_on_error(name):
                    logger.log(record)

    def finish(self, sae_path: Path | None) -> None:
        """Close every logger, including disabled ones. Further calls do nothing."""
        while self._loggers:
            name, logger = self._loggers.popitem()
            with self._disable_on_error(name):
                logger.finish(sae_path)

    @contextmanager
    def _disable_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if name not in self.failed_names:
                message = f"Logging to {name} has stopped: {summarize_error(error)}. The run continues without it."
                if isinstance(error, ImportError):
                    message += f" To enable it, run: pip install {name}"
                self._warn(message)
            self.failed_names.add(name)
