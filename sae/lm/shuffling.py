"""Seeded shuffling of documents across the shards of a corpus, in bounded memory.

The order is a function of the seed and the corpus alone. An unfinished capture relies on it, so changing a constant
here makes shuffled captures impossible to resume.
"""

import heapq
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from sae.lm.columns import Document

BUFFER_DOCUMENT_COUNT = 2**13
BUFFER_LENGTH = 2**22
"""The shuffle buffer holds at most this many characters or token ids, plus one document."""


@dataclass(frozen=True)
class TextShard:
    """One file of a corpus."""

    read_documents: Callable[[int | None], Iterator[Document]]
    """Takes a seed, or None for the stored order. Only a shard with random access uses the seed."""
    size: int = 1
    """The size relative to the other shards."""


def shuffle_shards(shards: Sequence[TextShard], seed: int, max_open_shards: int) -> Iterator[Document]:
    """Yield every document once: interleave the shards, and pass the result through a shuffle buffer."""
    return _shuffle_with_buffer(_interleave_shards(shards, seed, max_open_shards), random.Random(f"buffer {seed}"))


def generate_permutation(count: int, seed: int) -> list[int]:
    """Return a permutation of `range(count)`. Unlike `shuffle`, `random` is stable across Python versions."""
    generator = random.Random(seed)
    return sorted(range(count), key=lambda _: generator.random())


def _interleave_shards(shards: Sequence[TextShard], seed: int, max_open_shards: int) -> Iterator[Document]:
    """Open the shards in random order, and read from each in proportion to its size."""
    unopened_indices = iter(generate_permutation(len(shards), seed))
    # Entries are (length read / shard size, shard index, documents). The shard with the least progress is next.
    heap: list[tuple[float, int, Iterator[Document]]] = []

    def open_shards(count: int, progress: float) -> None:
        for index in itertools.islice(unopened_indices, count):
            heapq.heappush(heap, (progress, index, shards[index].read_documents(seed * len(shards) + index)))

    open_shards(max_open_shards, progress=0)
    while heap:
        progress, index, documents = heapq.heappop(heap)
        document = next(documents, None)
        if document is None:
            open_shards(1, progress)
        else:
            yield document
            heapq.heappush(heap, (progress + len(document) / max(1, shards[index].size), index, documents))


def _shuffle_with_buffer(documents: Iterable[Document], generator: random.Random) -> Iterator[Document]:
    buffer: list[Document] = []
    buffered_length = 0

    def pop_random_document() -> Document:
        index = int(generator.random() * len(buffer))
        buffer[index], buffer[-1] = buffer[-1], buffer[index]
        return buffer.pop()

    for document in documents:
        buffer.append(document)
        buffered_length += len(document)
        while len(buffer) > BUFFER_DOCUMENT_COUNT or buffered_length > BUFFER_LENGTH:
            selected = pop_random_document()
            buffered_length -= len(selected)
            yield selected
    while buffer:
        yield pop_random_document()
