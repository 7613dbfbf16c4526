"""`sae.cache` on tiny Hugging Face models."""

import json

import pytest
import torch

import sae
from tests.helpers.capture import (
    SAMPLE_TEXT,
    assert_close_in_bfloat16,
    compute_reference_activations,
    read_cache_column,
    write_text_file,
)


@pytest.fixture
def text_path(tmp_path):
    return write_text_file(tmp_path)


@pytest.fixture
def cache_directory(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def gpt2_directory(tiny_lm_directory):
    return tiny_lm_directory / "gpt2"


@pytest.mark.parametrize(
    "family, site, module_path, side",
    [
        ("gpt2", 0, "h.0", "output"),
        ("gpt2", 2, "h.2", "output"),
        ("gpt2", "transformer.h.1.mlp", "h.1.mlp", "output"),
        ("gpt2", "blocks.2.hook_resid_pre", "h.1", "output"),
        ("gpt2", "blocks.1.hook_resid_mid", "h.1.ln_2", "input"),
        ("gpt2", "blocks.1.hook_attn_out", "h.1.attn", "output"),
        ("gpt2", "blocks.1.mlp.hook_post", "h.1.mlp.act", "output"),
        ("llama", "blocks.0.hook_resid_pre", "embed_tokens", "output"),
        ("llama", "blocks.1.attn.hook_z", "layers.1.self_attn.o_proj", "input"),
        ("llama", "2", "layers.2", "output"),
        ("neox", "blocks.1.hook_resid_post", "layers.1", "output"),
        ("bert", 2, "encoder.layer.2", "output"),
        ("t5", 1, "block.1", "output"),
    ],
)
def test_cache_matches_reference_hook(tiny_lm_directory, text_path, cache_directory, family, site, module_path, side):
    model_directory = tiny_lm_directory / family
    expected, expected_token_ids = compute_reference_activations(model_directory, module_path, side, context_length=17)

    dataset = sae.cache(model_directory, site, text=text_path, context=17, out=cache_directory, quiet=True)

    assert_close_in_bfloat16(dataset[:], expected)
    assert read_cache_column(cache_directory, "token_ids").tolist() == expected_token_ids


def test_cache_records_format_and_origin(gpt2_directory, text_path, cache_directory):
    sae.cache(gpt2_directory, 1, text=text_path, out=cache_directory, quiet=True)

    manifest = json.loads((cache_directory / "manifest.json").read_text())
    assert manifest["version"] == 3
    assert manifest["origin"].items() >= {"model": str(gpt2_directory), "site": "1", "module": "h.1"}.items()
    assert read_cache_column(cache_directory, "activations").dtype == torch.bfloat16


def test_cache_stops_at_token_limit(gpt2_directory, text_path, cache_directory):
    dataset = sae.cache(gpt2_directory, 1, text=text_path, tokens=21, context=9, out=cache_directory, quiet=True)

    assert len(dataset) == 21
    assert read_cache_column(cache_directory, "positions").tolist() == [index % 8 + 1 for index in range(21)]


def test_cache_warns_when_text_is_shorter_than_token_limit(gpt2_directory, text_path, cache_directory, capsys):
    dataset = sae.cache(gpt2_directory, 0, text=text_path, tokens=5000, out=cache_directory, quiet=True)

    assert f"{len(dataset)} of the 5,000" in capsys.readouterr().err


@pytest.mark.parametrize("keep_special, expected_positions", [(False, [1, 2, 4, 5]), (True, [0, 1, 2, 3, 4, 5])])
def test_cache_applies_keep_special_within_text(
    gpt2_directory, tmp_path, cache_directory, keep_special, expected_positions
):
    text_path = write_text_file(tmp_path, "ab<s>cd")

    sae.cache(gpt2_directory, 0, text=text_path, keep_special=keep_special, out=cache_directory, quiet=True)

    assert read_cache_column(cache_directory, "positions").tolist() == expected_positions


def test_cache_ignores_byte_order_mark_and_crlf(gpt2_directory, text_path, tmp_path):
    windows_path = tmp_path / "windows.txt"
    windows_path.write_text(SAMPLE_TEXT, encoding="utf-8-sig", newline="\r\n")
    expected = sae.cache(gpt2_directory, 0, text=text_path, out=tmp_path / "expected", quiet=True)

    actual = sae.cache(gpt2_directory, 0, text=windows_path, out=tmp_path / "actual", quiet=True)

    assert torch.equal(actual[:], expected[:])


def write_jsonl_dataset(directory, documents):
    directory.mkdir()
    (directory / "train.jsonl").write_text("\n".join(json.dumps({"body": document}) for document in documents))
    return directory


def test_cache_of_streamed_dataset_equals_cache_of_files(tiny_lm_directory, tmp_path):
    documents = ["short", SAMPLE_TEXT, "a middling one", "  "]
    dataset_directory = write_jsonl_dataset(tmp_path / "dataset", documents)
    for index, document in enumerate(documents):
        (tmp_path / f"{index}.txt").write_text(document, encoding="utf-8")
    settings = {"model": tiny_lm_directory / "llama", "site": 1, "tokens": 90, "quiet": True}
    expected = sae.cache(**settings, text=sorted(tmp_path.glob("*.txt")), out=tmp_path / "expected")

    actual = sae.cache(**settings, dataset=dataset_directory, column="body", out=tmp_path / "actual")

    assert torch.equal(actual[:], expected[:])


@pytest.mark.parametrize("settings, message", [({}, "one of: body"), ({"split": "missing"}, "--split")])
def test_cache_rejects_missing_dataset_column_or_split(gpt2_directory, tmp_path, cache_directory, settings, message):
    dataset_directory = write_jsonl_dataset(tmp_path / "dataset", ["short"])

    with pytest.raises(sae.UserError, match=message):
        sae.cache(gpt2_directory, 1, dataset=dataset_directory, tokens=90, out=cache_directory, **settings)


@pytest.mark.parametrize(
    "overrides, message",
    [
        ({"site": 3}, r"(?s)0 to 2.*h\.N\.mlp.*blocks\.N\.hook_resid_pre"),
        ({"site": "h.1.mpl"}, "Did you mean 'h.1.mlp'"),
        ({"site": "wpe"}, "does not produce one vector per token"),
        ({"site": [1, "1"]}, "each site once"),
        ({"context": 5000}, "at most 1024"),
        ({"model": "/no/such/model"}, "Cannot load the model"),
        ({"text": "missing.txt"}, "missing.txt does not exist"),
        ({"dataset": "also"}, "either --text"),
        ({"tokkens": 5}, "Did you mean 'tokens'"),
    ],
)
def test_cache_leaves_no_output_when_settings_are_invalid(
    gpt2_directory, text_path, cache_directory, overrides, message
):
    settings = {"model": gpt2_directory, "site": 0, "text": text_path} | overrides

    with pytest.raises(sae.UserError, match=message):
        sae.cache(**settings, out=cache_directory, quiet=True)

    assert not cache_directory.exists()


@pytest.mark.parametrize(
    "content, message",
    [(b" \r\n\n", "is empty"), (b"<s>", "no tokens"), (SAMPLE_TEXT.encode("utf-16"), "Save it as UTF-8")],
    ids=["blank", "only_special_tokens", "utf16"],
)
def test_cache_leaves_no_output_when_text_is_invalid(gpt2_directory, text_path, cache_directory, content, message):
    text_path.write_bytes(content)

    with pytest.raises(sae.UserError, match=message):
        sae.cache(gpt2_directory, 0, text=text_path, out=cache_directory, quiet=True)

    assert not cache_directory.exists()


def test_cache_of_several_sites_equals_separate_caches(gpt2_directory, text_path, tmp_path, cache_directory):
    sites = [2, "h.0.mlp:input", "blocks.1.mlp.hook_post"]
    settings = {"text": text_path, "context": 17, "quiet": True}
    expected = [
        sae.cache(gpt2_directory, site, out=tmp_path / str(index), **settings)[:] for index, site in enumerate(sites)
    ]

    actual = sae.cache(gpt2_directory, sites, out=cache_directory, **settings)

    assert torch.equal(actual[:], torch.cat(expected, dim=1))
    assert actual.layout.inputs == (16, 16, 64)
    assert torch.equal(sae.open_activations(cache_directory / "h.0.mlp-input")[:], expected[1])


def test_cache_reads_module_input_when_site_has_input_suffix(gpt2_directory, text_path, cache_directory):
    expected, _ = compute_reference_activations(gpt2_directory, "h.0.ln_2", "output", context_length=17)

    actual = sae.cache(gpt2_directory, "h.0.mlp:input", text=text_path, context=17, out=cache_directory, quiet=True)

    assert_close_in_bfloat16(actual[:], expected)
