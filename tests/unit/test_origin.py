import copy
import json

import pytest

from sae.errors import UserError
from sae.origin import Origin, SiteOrigin, check_site_order

FIRST_SITE = SiteOrigin(model="gpt2", module="h.0", side="output")
SECOND_SITE = SiteOrigin(model="gpt2", module="h.1", side="output")


@pytest.mark.parametrize(
    "stored",
    [
        {},
        {"model": "gpt2", "site": 3, "context": 128, "keep_special": False},
        {"site": "conv", "tokens": False, "unknown_key": [1, 2]},
        {"inputs": [{}, {}], "targets": []},
        {"inputs": [{"site": "h.1.mlp:input"}], "targets": [{"site": "h.1.mlp", "centred": True}]},
    ],
)
def test_origin_round_trip_preserves_stored_json(stored):
    assert json.dumps(Origin.from_dict(stored).to_dict()) == json.dumps(stored)


@pytest.mark.parametrize(
    "stored, message",
    [
        ([], "must be a dictionary"),
        ({"context": "128"}, "context is '128'"),
        ({"inputs": []}, "no input site"),
        ({"targets": [{}]}, "no input site"),
        ({"inputs": "h.1"}, "inputs must be a list"),
        ({"inputs": [{}], "targets": [3]}, "must be a dictionary"),
    ],
)
def test_origin_from_dict_raises_when_malformed(stored, message):
    with pytest.raises(ValueError, match=message):
        Origin.from_dict(stored)


def test_origin_is_empty_only_without_information():
    assert Origin.from_dict({}).is_empty
    assert not Origin((FIRST_SITE,)).is_empty


def test_read_only_dict_rejects_mutation():
    view = Origin((FIRST_SITE,), (SECOND_SITE,)).to_read_only_dict()

    with pytest.raises(TypeError, match="read-only"):
        view["targets"] = []
    with pytest.raises(TypeError, match="read-only"):
        view["inputs"][0].update(site="h.2")


def test_read_only_dict_supports_copying_and_json():
    view = Origin((FIRST_SITE,)).to_read_only_dict()

    assert copy.deepcopy(view) == json.loads(json.dumps(view)) == FIRST_SITE.to_dict()
    assert (view | {"module": "h.1"}) == SECOND_SITE.to_dict()


def test_check_site_order_raises_when_sites_are_permuted():
    with pytest.raises(UserError, match=r"gpt2 h\.0 output, gpt2 h\.1 output"):
        check_site_order(Origin((FIRST_SITE, SECOND_SITE)), Origin((SECOND_SITE, FIRST_SITE)))


def test_check_site_order_accepts_different_sites():
    check_site_order(Origin((FIRST_SITE, SECOND_SITE)), Origin((SiteOrigin(), SiteOrigin())))
