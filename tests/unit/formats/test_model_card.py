import re

import pytest

from sae.config.schemas import TrainConfig
from sae.formats.model_card import UNKNOWN_TRAINING_NOTE, CardDetails, build_model_card
from tests.helpers.factories import make_random_sae


def test_model_card_metadata_names_base_model():
    model = make_random_sae(3, 4)
    model.origin = {"model": "org/name"}

    card = build_model_card(model, "saelens", CardDetails(repository="me/sae"))

    assert card.data.to_dict() == {"base_model": "org/name", "library_name": "saelens", "tags": ["sparse-autoencoder"]}


@pytest.mark.parametrize(
    "format_name, expected_call",
    [
        ("sae", 'sae.load("me/sae")'),
        ("saelens", 'SAE.load_from_disk(snapshot_download("me/sae"))'),
        ("sparsify", 'SparseCoder.load_from_hub("me/sae")'),
    ],
)
def test_model_card_shows_loading_call_of_target_framework(format_name, expected_call):
    card = build_model_card(make_random_sae(3, 4), format_name, CardDetails(repository="me/sae"))

    assert expected_call in card.text


def test_model_card_lists_only_the_methods_that_were_on():
    config = TrainConfig(
        l0=2,
        resample="residual",
        untangle=30,
        recycle=0,
        robust=True,
        unshrink=False,
        init="/home/me/base",
        device="cpu",
    )

    card = build_model_card(make_random_sae(3, 4), "sae", CardDetails(config=config, methods=["L0 controller"]))

    settings = dict(re.findall(r"(?m)^\| (\w+) \| `(.*?)` \| .+ \|$", card.text))
    assert settings.items() >= {"untangle": "30", "robust": "True", "resample": "residual", "init": "base"}.items()
    assert not settings.keys() & {"recycle", "unshrink", "device"}
    assert "methods that were on: L0 controller." in card.text


def test_model_card_without_run_lists_options_and_says_that_the_rest_is_unknown():
    card = build_model_card(make_random_sae(3, 4, arch="topk", l0=2, auxk=0.5), "sae", CardDetails())

    assert "| auxk | `0.5` |" in card.text
    assert UNKNOWN_TRAINING_NOTE in card.text


def test_model_card_omits_base_model_when_it_is_not_a_hub_id():
    model = make_random_sae(3, 4)
    model.origin = {"model": "./local-lm"}

    card = build_model_card(model, "sae", CardDetails())

    assert "local-lm" not in card.content


def test_model_card_removes_markdown_delimiters_from_values():
    model = make_random_sae(3, 4)
    model.origin = {"site": "a|b`c\nd"}

    card = build_model_card(model, "sae", CardDetails())

    assert "| site | `a b c d` |" in card.text
