"""The `sae` command. It parses the arguments, calls the public function of the same name and prints the result."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence
from typing import Any

import sae
from sae.cli.arguments import parse_arguments
from sae.cli.eval_command import run_eval_command
from sae.cli.output import format_metrics
from sae.errors import UserError
from sae.utils.host_memory import find_host_memory_limit
from sae.utils.json_io import to_strict_json
from sae.utils.launcher import get_launcher_rank
from sae.utils.standard_streams import discard_buffered_output, ignore_stderr_errors

LIBRARY_VERBOSITY = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error"}
"""Environment defaults that keep the loading messages of these libraries from obscuring our own."""
INTERRUPTED_EXIT_CODE = 130
FULL_COLLECTION_THRESHOLD = 1000
"""Python's default, 10, causes many full collections while torch and transformers are imported."""
LOADER_ALLOCATION_MESSAGE = "failed to map segment from shared object"
"""The dynamic loader's error when a library does not fit under `ulimit -v`."""

COMMANDS_RETURNING_RUNS = ("train", "demo", "toy")
COMMANDS_WITH_SUMMARY = ("train", "demo", "sweep")
COMMANDS_WITHOUT_METRICS = ("cache", "report", "export", "prune")


@ignore_stderr_errors()
def main(argv: Sequence[str] | None = None) -> None:
    """Run the command line `argv`, which defaults to the arguments of this process."""
    if argv is None:
        _reduce_full_collections()
    options = parse_arguments(argv)
    command = options.pop("command")
    as_json = options.pop("json", False)
    for name, value in LIBRARY_VERBOSITY.items():
        os.environ.setdefault(name, value)
    if options.get("quiet"):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

    try:
        result = run_eval_command(options) if command == "eval" else getattr(sae, command)(**options)
        metrics = _get_metrics(command, result)
        if metrics and _is_main_process(options.get("distributed", False)):
            _print_result(to_strict_json(metrics) if as_json else _format_result(command, result, metrics))
    except UserError as error:
        sys.exit(f"Error: {error}")
    except (OSError, ImportError, MemoryError) as error:
        limit_name = find_host_memory_limit().name
        if limit_name and _is_library_allocation_failure(error):
            sys.exit(f"Error: There is not enough memory to load the libraries. Raise {limit_name}.")
        if not isinstance(error, OSError):
            raise
        message = str(error).removeprefix(f"[Errno {error.errno}] ")
        sys.exit(f"Error: {message}")
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
        sys.exit(INTERRUPTED_EXIT_CODE)


def _reduce_full_collections() -> None:
    """Avoid most garbage collections of the oldest generation, which traverse the objects of all imported modules."""
    young_threshold, middle_threshold, _ = gc.get_threshold()
    gc.set_threshold(young_threshold, middle_threshold, FULL_COLLECTION_THRESHOLD)
    atexit.register(gc.freeze)  # The interpreter collects several times while it exits.


def _get_metrics(command: str, result: Any) -> dict[str, Any] | None:
    """Return the metrics in the `result` of `command`, if it has any."""
    if command == "sweep":
        return {"runs": result.table}
    if command in COMMANDS_RETURNING_RUNS:
        return result.metrics
    if command in COMMANDS_WITHOUT_METRICS:
        return None
    return result


def _format_result(command: str, result: Any, metrics: dict[str, Any]) -> str:
    if command in COMMANDS_WITH_SUMMARY:
        # This imports torch, which `sae --help` must not.
        from sae.cli.summary import format_summary

        return format_summary(result)
    return format_metrics(metrics)


def _is_library_allocation_failure(error: BaseException | None) -> bool:
    """Return whether `error`, or one that it wraps, is an allocation failure while importing a library."""
    while error is not None:
        if isinstance(error, MemoryError) or LOADER_ALLOCATION_MESSAGE in str(error):
            return True
        error = error.__context__
    return False


def _print_result(text: str) -> None:
    """Print `text` to stdout. Unlike a message on stderr, a result that cannot be written is an error."""
    try:
        print(text, flush=True)
    except OSError as error:
        discard_buffered_output(sys.stdout)
        raise OSError(error.errno, f"Cannot write the metrics to stdout: {error.strerror}.") from error


def _is_main_process(distributed: bool) -> bool:
    return not distributed or get_launcher_rank() in (None, 0)
