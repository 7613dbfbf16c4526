import pytest
import torch
from torch.testing import assert_close

from sae import UserError
from sae.superposition import toy_training, train_toys


def test_train_toys_result_is_independent_of_group_size(monkeypatch):
    settings = {"features": 4, "dims": 2, "sparsities": [0.5, 0.9], "importances": [1.0, [1, 2, 3, 4]], "steps": 30}
    expected = train_toys(**settings)

    monkeypatch.setattr(toy_training, "MAX_GROUP_ELEMENTS", 1)
    actual = train_toys(**settings)

    assert_close([toy.W for toy in actual], [toy.W for toy in expected], atol=1e-3, rtol=0)
    assert not torch.allclose(expected[0].W, expected[1].W)


def test_train_toys_trains_when_gradients_are_disabled():
    (expected,) = train_toys(4, 2, 0.5, steps=5)
    with torch.no_grad():
        (actual,) = train_toys(4, 2, 0.5, steps=5)
    assert torch.equal(actual.W, expected.W)


@pytest.mark.parametrize("sparsities, message", [([1.0], "sparsity from 0 to"), ([], r"len\(sparsities\) is 0")])
def test_train_toys_rejects_invalid_sparsities(sparsities, message):
    with pytest.raises(UserError, match=message):
        train_toys(2, 1, sparsities)
