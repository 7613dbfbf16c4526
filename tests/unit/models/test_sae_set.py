import json

import pytest
import torch

import sae
from sae.layout import Layout
from tests.helpers.factories import make_random_sae


@pytest.fixture
def sae_set():
    members = {"h.3.mlp": make_random_sae(4, 12, seed=0), "h.5.mlp": make_random_sae(6, 10, seed=1)}
    for name, member in members.items():
        member.origin = {"site": name}
    return sae.SAESet(members)


def test_sae_set_selects_by_name_or_block_index(sae_set):
    assert sae_set[5] is sae_set["h.5.mlp"]
    with pytest.raises(KeyError, match=r"h\.3\.mlp, h\.5\.mlp"):
        sae_set[0]


def test_sae_set_applies_each_member_to_its_columns(sae_set):
    x = torch.randn(2, 7, 10)
    expected = torch.cat([sae_set[3](x[..., :4]), sae_set[5](x[..., 4:])], dim=-1)

    torch.testing.assert_close(sae_set(x), expected)
    torch.testing.assert_close(sae_set.decode(sae_set.encode(x)), expected)
    with pytest.raises(sae.UserError, match=r"width 4 \+ 6"):
        sae_set(x[..., :4])


def test_sae_set_rejects_invalid_members():
    autoencoder = make_random_sae(4, 8)

    with pytest.raises(sae.UserError, match="mixes"):
        sae.SAESet({"0": autoencoder, "1": make_random_sae(Layout((4,), (4,)), 8)})
    with pytest.raises(sae.UserError, match="directory names"):
        sae.SAESet({"a/b": autoencoder})


def test_saved_set_loads_as_set_and_as_members(sae_set, tmp_path):
    x = torch.randn(5, 10)

    sae.save(sae_set, tmp_path / "set")

    assert torch.equal(sae.load(tmp_path / "set")(x), sae_set(x))
    assert torch.equal(sae.load(tmp_path / "set" / "h.5.mlp").w_dec, sae_set[5].w_dec)
    with pytest.raises(sae.UserError, match="holds a set of 2"):
        sae.compare(tmp_path / "set")


@pytest.mark.parametrize("changes", [{"format": 99}, {"members": []}, {"members": ["../h.3.mlp"]}, {"members": ["7"]}])
def test_load_rejects_invalid_set_manifest(sae_set, changes, tmp_path):
    sae.save(sae_set, tmp_path / "set")
    manifest_path = tmp_path / "set" / "set.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | changes))

    with pytest.raises(sae.UserError, match=r"set\.json|incomplete"):
        sae.load(tmp_path / "set")
