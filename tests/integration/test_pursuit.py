from itertools import repeat

import pytest

import sae
from tests.helpers.factories import FAST_TRAIN_KWARGS


def test_train_rejects_pursuit_transcoder_before_writing_output(activations, tmp_path):
    output_directory = tmp_path / "run"

    with pytest.raises(sae.UserError, match="no encoder"):
        sae.train(activations, target=activations, arch="pursuit", out=output_directory, **FAST_TRAIN_KWARGS)

    assert not output_directory.exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"arch": "l1", "distill": 20_000}, "--distill does not apply to l1"),
        ({"arch": "topk", "unmerge": True}, "--unmerge does not apply to topk"),
        ({"arch": "pursuit", "distill": 100}, "below the minimum"),
    ],
)
def test_train_rejects_pursuit_settings_that_do_not_apply(activations, settings, message):
    with pytest.raises(sae.UserError, match=message):
        sae.train(activations, **settings, **FAST_TRAIN_KWARGS)


def test_train_rejects_distilling_a_stream(activations):
    with pytest.raises(sae.UserError, match="a stream does not allow"):
        sae.train(repeat(activations), arch="pursuit", distill=20_000, **FAST_TRAIN_KWARGS)
