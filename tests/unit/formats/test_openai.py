import pytest
import torch

import sae
from tests.helpers.formats import INPUTS, make_random_weights


@pytest.fixture
def signed_topk_path(tmp_path):
    """A file in the legacy `torch.save` format, with an uppercase suffix and mostly negative pre-activations."""
    weights = make_random_weights()
    state = {
        "encoder.weight": weights["W_enc"].T,
        "latent_bias": weights["b_enc"] - 9,
        "decoder.weight": weights["W_dec"].T,
        "pre_bias": weights["b_dec"],
        "activation": "TopK",
        "activation.k": 3,
        "activation.postact_fn": "Identity",
    }
    path = tmp_path / "resid_post_mlp_v5/8.PT"
    path.parent.mkdir()
    torch.save(state, path, _use_new_zipfile_serialization=False)
    return path


def test_load_supports_topk_without_relu(signed_topk_path):
    z = sae.load(signed_topk_path).encode(INPUTS)

    assert (z.count_nonzero(1) == 3).all()
    assert (z < 0).any()


def test_load_infers_site_from_path(signed_topk_path):
    assert sae.load(signed_topk_path).origin["site"] == "blocks.8.hook_resid_post"


def test_load_rejects_pickled_module(tmp_path):
    torch.save(torch.nn.Linear(2, 2), tmp_path / "8.pt")

    with pytest.raises(sae.UserError, match="never unpickled"):
        sae.load(tmp_path / "8.pt")


def test_load_rejects_unknown_tensor(signed_topk_path):
    torch.save(torch.load(signed_topk_path) | {"decoder.bias": torch.ones(6)}, signed_topk_path)

    with pytest.raises(sae.UserError, match=r"do not define: decoder\.bias"):
        sae.load(signed_topk_path)


def test_load_names_keys_of_unsupported_state_dict(tmp_path):
    torch.save({"dictionary": torch.ones(2, 2)}, tmp_path / "model.pt")

    with pytest.raises(sae.UserError, match="unsupported format: a state dict with the keys dictionary"):
        sae.load(tmp_path / "model.pt")
