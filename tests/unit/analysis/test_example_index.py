import pytest
import torch

import sae
from sae.analysis import example_index
from sae.analysis.example_collector import TOP_EXAMPLE_COUNT
from tests.helpers.factories import make_random_sae


@pytest.fixture(scope="module")
def index(text_run):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(example_index, "CHUNK_ROWS", 1000)
        return sae.examples(text_run.folder, text_run.folder / "cache", quiet=True)


@pytest.fixture(scope="module")
def dense_codes(text_run):
    return text_run.sae.encode(sae.open_activations(text_run.folder / "cache")[:]).detach()


@pytest.fixture(scope="module")
def frequent_latents(dense_codes):
    return dense_codes.count_nonzero(0).topk(20).indices.tolist()


@pytest.fixture(scope="module")
def examples(index, frequent_latents):
    return [example for latent in frequent_latents for example in index[latent].top + index[latent].others]


def test_index_iterates_over_all_latents(index):
    assert len(list(index)) == 64


def test_index_rejects_latent_out_of_range(index):
    with pytest.raises(sae.UserError, match="from 0 to 63"):
        index[64]


def test_top_examples_are_largest_activations(index, dense_codes, frequent_latents):
    for latent in frequent_latents:
        expected = dense_codes[:, latent].topk(TOP_EXAMPLE_COUNT).values.tolist()
        assert [example.value for example in index[latent].top] == pytest.approx(expected, rel=1e-4)


def test_firing_rate_matches_dense_codes(index, dense_codes, frequent_latents):
    for latent in frequent_latents:
        expected = (dense_codes[:, latent] > 0).float().mean().item()
        assert index[latent].firing_rate == pytest.approx(expected, abs=1e-3)


def test_example_value_matches_its_row(examples, dense_codes):
    for example in examples:
        assert example.value == pytest.approx(dense_codes[example.row, example.latent].item(), abs=1e-4)


def test_example_text_is_substring_of_corpus(examples, text_run):
    corpus = (text_run.folder.parent / "text.txt").read_text(encoding="utf-8")

    for example in examples:
        assert example.text in corpus


def test_example_values_move_from_continuation_tokens_to_character_start(examples):
    for example in examples:
        assert max(example.values) >= example.value
        for token, value in zip(example.tokens[1:], example.values[1:], strict=True):
            assert token or value == 0


def test_examples_html_escapes_markup(index):
    page = "".join(latent_examples._repr_html_() for latent_examples in index)

    assert "&lt;" in page
    assert "<img" not in page
    assert "🦜" in page


def test_examples_skip_non_finite_rows():
    model = make_random_sae(8, 5)
    x = torch.randn(300, 8)
    x[7] = torch.inf
    x[9, 0] = torch.nan
    finite_x = x.where(x.isfinite().all(1, keepdim=True), 0)

    top_example = sae.examples(model, x, quiet=True)[2].top[0]

    assert top_example.row == model.encode(finite_x)[:, 2].argmax()


def test_example_shows_row_index_when_data_has_no_tokens():
    model = make_random_sae(8, 5)

    top_example = sae.examples(model, torch.randn(300, 8), quiet=True)[2].top[0]

    assert top_example.tokens == []
    assert repr(top_example) == f"{top_example.value:.3g} at {top_example.row}"
