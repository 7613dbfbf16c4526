"""An iterator that a background thread fills in advance."""

import queue
import threading
import weakref
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, Self, TypeVar

JOIN_TIMEOUT_SECONDS = 10
"""A thread that is blocked on a pipe or on the network is abandoned after this time."""

T = TypeVar("T")


class Prefetcher(Generic[T]):
    """Yields the items of `items`, of which a thread produces up to `capacity` in advance.

    An exception from `items` is raised in its position. The thread stops on `close`, on garbage collection and at
    interpreter exit.
    """

    def __init__(self, items: Iterator[T], capacity: int) -> None:
        self._queue: queue.Queue[T | BaseException] = queue.Queue(capacity)
        stop_event = threading.Event()
        thread = threading.Thread(target=_produce, args=(items, self._queue, stop_event), daemon=True)
        self._finalizer = weakref.finalize(self, _stop_thread, thread, self._queue, stop_event)
        thread.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> T:
        if not self._finalizer.alive:
            raise StopIteration
        item = self._queue.get()
        if isinstance(item, BaseException):
            self.close()
            raise item
        return item

    def close(self) -> None:
        """Stop the thread, and discard the prefetched items."""
        self._finalizer()


def _produce(items: Iterator[Any], item_queue: "queue.Queue[Any]", stop_event: threading.Event) -> None:
    try:
        while not stop_event.is_set():
            item_queue.put(next(items))
    except BaseException as error:  # This includes the StopIteration that ends the items.
        item_queue.put(error)


def _stop_thread(thread: threading.Thread, item_queue: "queue.Queue[Any]", stop_event: threading.Event) -> None:
    stop_event.set()
    # The thread puts at most one more item, so one free slot unblocks it.
    with suppress(queue.Empty):
        item_queue.get_nowait()
    # Garbage collection can run on the thread itself.
    if thread is not threading.current_thread():
        thread.join(JOIN_TIMEOUT_SECONDS)
