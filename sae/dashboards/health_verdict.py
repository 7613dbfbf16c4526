"""The overall verdict that follows from the health checks, for the printed summary and for the report."""

from collections.abc import Iterable, Sequence

from sae.dashboards.diagnostics import Check
from sae.utils.json_io import JsonDict

HEALTHY = "Healthy"
NOT_FULLY_JUDGED = "Not fully judged"
NEEDS_ATTENTION = "Needs attention"


def get_verdict(checks: Iterable[Check]) -> str:
    """Return `HEALTHY` only if every check passed."""
    statuses = {check.status for check in checks}
    if "failed" in statuses:
        return NEEDS_ATTENTION
    return NOT_FULLY_JUDGED if "not judged" in statuses else HEALTHY


def describe_checks(checks: Sequence[Check]) -> JsonDict:
    """Return the `verdict` and `checks` entries of a run in the report's data."""
    return {"verdict": get_verdict(checks), "checks": [check._asdict() for check in checks]}
