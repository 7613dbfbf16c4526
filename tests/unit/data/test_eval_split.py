import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sae.data.eval_split import EvalSplit


@given(eval_count=st.integers(1, 50_000), training_count=st.integers(0, 50_000))
def test_eval_split_partitions_rows(eval_count, training_count):
    total_count = eval_count + training_count

    split = EvalSplit(total_count, eval_count)

    assert len(split.eval_indices) == eval_count
    indices = np.concatenate([split.eval_indices, split.get_training_indices(np.arange(training_count))])
    assert np.array_equal(np.sort(indices), np.arange(total_count))
