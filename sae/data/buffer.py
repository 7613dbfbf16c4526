"""Selection of the shuffle buffer for a dataset or an iterator of batches."""

from collections.abc import Iterator

from torch import Tensor

from sae.data.dataset import Activations
from sae.data.device_transfer import HOST_BUFFER_SIZE
from sae.data.eval_split import DEFAULT_EVAL_ROWS
from sae.data.random_access_buffer import RandomAccessBuffer
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.data.stream import BatchStream
from sae.data.streaming_buffer import StreamingBuffer
from sae.layout import Layout
from sae.origin import Origin

STREAM_BUFFER_BYTES = 2**27
"""How much training data is read from a stream before training starts."""


def open_buffer(
    source: Activations | BatchStream | Iterator[Tensor],
    eval_rows: int | None,
    origin: Origin | None = None,
    layout: Layout | None = None,
) -> ShuffleBuffer:
    """Return the shuffle buffer for `source`.

    Args:
        source: A dataset or a stream. A stream that ends before it fills the buffer is treated as a dataset, so it
            can be reshuffled and repeated.
        eval_rows: The number of evaluation rows, or None for the default.
        origin: The origin of a stream, if known. A dataset has its own.
        layout: The layout of a stream. The default is one site.
    """
    if isinstance(source, Activations):
        return RandomAccessBuffer(source, eval_rows)
    stream = source if isinstance(source, BatchStream) else BatchStream(source)
    stream_eval_rows = eval_rows or DEFAULT_EVAL_ROWS

    # The first batch gives the size of a row, which determines how many rows fill the buffer.
    batches = stream.read_batches(1)
    required_count = stream_eval_rows
    if batches:
        row_bytes = batches[0][0].nbytes
        required_count += max(HOST_BUFFER_SIZE.min_rows, STREAM_BUFFER_BYTES // row_bytes)
        batches += stream.read_batches(required_count - len(batches[0]))
    initial_rows = Activations.from_arrays(batches, "The data", origin, layout)
    if len(initial_rows) < required_count:
        return RandomAccessBuffer(initial_rows, eval_rows)
    return StreamingBuffer(initial_rows, stream, stream_eval_rows, HOST_BUFFER_SIZE)
