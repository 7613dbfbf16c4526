"""Cache writes on a background thread, so that they overlap the next forward passes."""

from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Self

import torch
from torch import Tensor

from sae.data.cache import CacheWriter

MAX_PENDING_BYTES = 2**27


class BackgroundWriter:
    """Runs calls to `CacheWriter`s in order on one thread. A failure is raised by a later call, or on exit."""

    def __init__(self) -> None:
        self._executor = ThreadPoolExecutor(max_workers=1)
        self._pending: deque[tuple[Future[None], int]] = deque()
        self._has_failed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_exception_info: object) -> None:
        # Complete shards are written even after an interrupt.
        self._executor.shutdown()
        if exception_type is None:
            self.wait_for_pending()

    def add_batch(self, writer: CacheWriter, columns: Mapping[str, Tensor]) -> None:
        """Queue `writer.add_batch(columns)`. Activations on a CUDA device are copied without blocking."""
        activations = columns["activations"]
        if activations.is_cuda:
            copy_event = torch.cuda.Event()
            columns = {**columns, "activations": activations.to("cpu", non_blocking=True)}
            copy_event.record(torch.cuda.current_stream(activations.device))
            self.submit(copy_event.synchronize)
        elif not activations.is_cpu:
            columns = {**columns, "activations": activations.cpu()}
        self.submit(writer.add_batch, columns, byte_count=activations.nbytes)

    def submit(self, function: Callable[..., None], *arguments: Any, byte_count: int = 0) -> None:
        """Queue a call whose arguments hold `byte_count` bytes. Blocks while earlier calls hold MAX_PENDING_BYTES."""
        while self._pending and (self._pending[0][0].done() or self._get_pending_bytes() > MAX_PENDING_BYTES):
            self._wait_for_oldest()
        self._pending.append((self._executor.submit(self._run_call, function, arguments), byte_count))

    def wait_for_pending(self) -> None:
        """Block until every queued call has finished."""
        while self._pending:
            self._wait_for_oldest()

    def _wait_for_oldest(self) -> None:
        future, _ = self._pending.popleft()
        future.result()

    def _get_pending_bytes(self) -> int:
        return sum(byte_count for _, byte_count in self._pending)

    def _run_call(self, function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
        # After a failed write, a later call could store rows under the wrong shard index.
        if self._has_failed:
            return
        try:
            function(*arguments)
        except BaseException:
            self._has_failed = True
            raise
