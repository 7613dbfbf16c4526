import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from sae.kernels.cpu.key_selection import find_kth_largest
from sae.kernels.cpu.sort_keys import MAX_KEY, MIN_KEY

KEYS = st.integers(-3, 3) | st.integers(MIN_KEY, MAX_KEY) | st.sampled_from([MIN_KEY, MAX_KEY])


@given(keys=st.lists(KEYS, min_size=1, max_size=20), repeat_count=st.integers(1, 7), k=st.integers(1, 140))
def test_find_kth_largest_matches_sorting(keys, repeat_count, k):
    keys = keys * repeat_count
    k = min(k, len(keys))

    assert find_kth_largest(np.array(keys, np.int32), k) == sorted(keys)[-k]
