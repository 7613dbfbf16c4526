"""One wandb run and one TensorBoard log for all members of a set."""

import math
from collections.abc import Iterable

from sae.models import SAESet
from sae.runs.run_logger import RunLogger
from sae.utils.json_io import JsonDict


class SetDashboard:
    """Merges the members' records in step order, and logs each under its member's name, as in `h.3.mlp/train/l0`.

    On a GPU, the members' steps complete with different delays, and wandb drops a record whose step is lower than
    the previous one. A record is therefore held until every active member has logged its step or a later one.

    Args:
        logger: Receives the merged records.
        member_names: The members that have not diverged.
    """

    def __init__(self, logger: RunLogger, member_names: Iterable[str]) -> None:
        self._logger = logger
        self._latest_steps = dict.fromkeys(member_names, 0)
        self._pending_records: list[JsonDict] = []

    def log(self, member_name: str, record: JsonDict) -> None:
        self._pending_records.append(record | {"event": f"{member_name}/{record['event']}"})
        self._latest_steps[member_name] = record["step"]
        self._forward_records(min(self._latest_steps.values()))

    def log_set_record(self, record: JsonDict) -> None:
        """Queue a record that describes the whole set. Its metric names get no prefix."""
        self._pending_records.append(record)

    def remove_member(self, member_name: str) -> None:
        """Stop waiting for a member that has diverged."""
        self._latest_steps.pop(member_name, None)

    def close(self, trained_set: SAESet | None) -> None:
        """Forward all pending records, and call `RunLogger.close`."""
        self._forward_records(max_step=math.inf)
        self._logger.close(trained_set)

    def _forward_records(self, max_step: float) -> None:
        self._pending_records.sort(key=lambda record: record["step"])
        while self._pending_records and self._pending_records[0]["step"] <= max_step:
            self._logger.log(self._pending_records.pop(0))
