import pytest
import torch

from sae.lm.model_identity import compute_weights_checksum, is_same_model
from sae.origin import SiteOrigin


@pytest.mark.parametrize(
    "first, second, expected",
    [
        ({"model": "gpt2"}, {"model": "openai-community/gpt2", "revision": "main"}, True),
        ({"model": "gpt2"}, {"model": "distilbert/distilgpt2"}, False),
        ({"model": "a/b"}, {"model": "a/b", "revision": "step1000"}, False),
        ({"model": "a/b"}, {"model": "a/b", "revision": "9270f51"}, None),
        ({"model": "a/b", "revision": "9270f5117"}, {"model": "a/b", "revision": "9270f51"}, True),
        ({"model": "/moved/lm"}, {"model": "/elsewhere/lm"}, True),
        ({"model": "/models/copy"}, {"model": "a/b"}, None),
        ({"model": "/models/lm", "model_type": "gpt2"}, {"model": "a/lm", "model_type": "llama"}, False),
        ({"model": "a/b", "weights_checksum": "1"}, {"model": "c/d", "weights_checksum": "1"}, True),
        ({"model": "a/b", "weights_checksum": "1"}, {"model": "a/b", "weights_checksum": "2"}, False),
        ({"model": "b", "weights_checksum": "1"}, {"model": "b", "weights_checksum": "2", "dtype": "float16"}, True),
        ({}, {"model": "a/b"}, None),
    ],
)
def test_is_same_model_ignores_aliases_and_locations(first, second, expected):
    assert is_same_model(SiteOrigin(**first), SiteOrigin(**second)) is expected


def test_is_same_model_distinguishes_existing_directories(tmp_path):
    assert is_same_model(SiteOrigin(model=str(tmp_path)), SiteOrigin(model=str(tmp_path.parent))) is False


def test_weights_checksum_depends_on_values_but_not_on_dtype():
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 8)
    checksum = compute_weights_checksum(model)

    assert compute_weights_checksum(model.bfloat16()) == checksum
    assert compute_weights_checksum(torch.nn.Linear(8, 8)) != checksum
