"""Where a run writes its results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from sae.errors import UserError
from sae.runs.run_directory import RunDirectory
from sae.utils.json_io import JsonDict

Callback = Callable[[JsonDict], object]


@dataclass(frozen=True, kw_only=True)
class OutputOptions:
    """The destinations of a run. They are not settings, so a config file cannot make a run upload anything."""

    directory: RunDirectory | None = None
    """The directory of the run or sweep. None keeps the results in memory only."""
    resume: bool = False
    """Whether `directory` may already hold the run."""
    wandb: Any = None
    """A wandb `project`, an `entity/project`, or a run from `wandb.init`."""
    tensorboard: bool = False
    report: bool = True
    """Whether to write the HTML report."""
    callbacks: Sequence[Callback] = ()
    """Each is called with every log record."""

    def __post_init__(self) -> None:
        if self.tensorboard and self.directory is None:
            raise UserError("tensorboard=True needs an output directory for its event files.", "Pass out=.")
        if self.resume and self.directory is None:
            raise UserError("resume=True needs the directory of the run to resume.", "Pass out=.")
        if self.wandb not in (None, False) and not _is_wandb_destination(self.wandb):
            raise UserError(f"wandb is {self.wandb!r}.", "Pass the name of a project, or a run from wandb.init.")
        if not isinstance(self.callbacks, Sequence) or not all(map(callable, self.callbacks)):
            raise UserError(f"callbacks is {self.callbacks!r}.", "Pass a list of functions that take one log record.")


def _is_wandb_destination(value: object) -> bool:
    if isinstance(value, str):
        _, _, project = value.rpartition("/")
        return bool(project.strip())
    # Duck typing avoids importing wandb.
    return hasattr(value, "log_artifact")
