"""Sequential access to batches of activations, identical on every rank."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from sae.utils.distributed import SINGLE_PROCESS, DistributedContext


class BatchStream:
    """Reads batches on the main process and broadcasts them, because the other ranks' sources might differ.

    Args:
        items: Batches, [rows, width], or the inputs of `make_batch`.
        distributed_context: The ranks that receive the batches.
        make_batch: Computes a batch from an item, for example by a forward pass. It is not called for skipped items.

    Attributes:
        consumed_count: The number of items requested from `items`, which is the position that a checkpoint stores.
        is_waiting: Whether a call to `next(items)` is in progress. Such a call can block indefinitely.
    """

    def __init__(
        self,
        items: Iterator[Any],
        distributed_context: DistributedContext = SINGLE_PROCESS,
        make_batch: Callable[[Any], Tensor] | None = None,
    ) -> None:
        self._items = items
        self._distributed_context = distributed_context
        self._make_batch = make_batch
        self.consumed_count = 0
        self.is_waiting = False

    def read_batches(self, min_row_count: int) -> list[Tensor]:
        """Return non-empty batches with at least `min_row_count` rows in total, or fewer if the stream ends."""
        batches = []
        row_count = 0
        while row_count < min_row_count:
            batch = self._read_batch()
            if batch is None:
                break
            if len(batch):
                batches.append(batch)
                row_count += len(batch)
        return batches

    def skip_to(self, consumed_count: int) -> None:
        """Discard items until `consumed_count` have been consumed."""
        while self.consumed_count < consumed_count:
            self._read_item()

    def _read_batch(self) -> Tensor | None:
        batch = self._read_item()
        if batch is not None and self._make_batch is not None:
            batch = self._make_batch(batch)
        return self._distributed_context.broadcast(batch)

    def _read_item(self) -> Any:
        """Return the next item, or None at the end of the stream and on all ranks but the main one."""
        self.consumed_count += 1
        self.is_waiting = True
        try:
            return next(self._items, None) if self._distributed_context.is_main_process else None
        finally:
            self.is_waiting = False
