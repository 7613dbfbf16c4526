"""`sae bench`."""

from typing import Any

from sae.config.fields import check_setting_names
from sae.config.schemas import BenchConfig
from sae.runs.benchmark import run_benchmark


def bench(**settings: Any) -> dict[str, Any]:
    """Check each kernel against the reference, then time training and inference.

    Args:
        settings: The fields of `BenchConfig`.
    """
    check_setting_names(settings, BenchConfig.get_field_names())
    return run_benchmark(BenchConfig.from_dict(settings))
