import pytest
import torch
from torch.testing import assert_close

from sae.utils.chunking import apply_in_chunks


@pytest.mark.parametrize("row_count", [0, 1, 4, 5, 13])
def test_apply_in_chunks_matches_single_call(row_count):
    def function(matrix, scales):
        assert len(matrix) <= 4
        return matrix.argmax(1), matrix * scales[:, None]

    matrix = torch.randn(row_count, 3)
    scales = torch.randn(row_count)

    actual = apply_in_chunks(function, 4, matrix, scales)

    assert_close(list(actual), [matrix.argmax(1), matrix * scales[:, None]])
