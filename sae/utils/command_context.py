"""The context in which every public function that does lengthy work runs."""

from collections.abc import Iterator
from contextlib import contextmanager

from sae.utils.cpu_contention import throttle_spinning_under_contention
from sae.utils.device import translate_oom_errors
from sae.utils.standard_streams import ignore_stderr_errors


@contextmanager
def command_context(oom_remedy: str = "use a machine with more memory") -> Iterator[None]:
    """Tolerate a broken stderr and shared CPUs, and report exhausted memory as `UserError`. Also a decorator.

    Args:
        oom_remedy: A clause, such as "lower --rows", for an allocation failure that no inner code has translated.
    """
    with ignore_stderr_errors(), translate_oom_errors(oom_remedy), throttle_spinning_under_contention():
        yield
