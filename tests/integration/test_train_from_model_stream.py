"""Training with `stream=True`, on activations that come directly from the language model."""

import numpy as np
import pytest
import torch

import sae
from sae.config.schemas import CaptureConfig
from sae.lm import token_pipeline
from sae.runs.capture_stream import CaptureStream
from sae.utils.distributed import SINGLE_PROCESS
from tests.helpers.files import REPOSITORY_ROOT

BROWSER_SCRIPT = (REPOSITORY_ROOT / "sae/dashboards/page/browser.js").read_text(encoding="utf-8")


@pytest.fixture(
    scope="module",
    params=[{"site": 1}, {"site": "h.1.mlp:input", "target_site": "h.1.mlp"}],
    ids=["autoencoder", "transcoder"],
)
def streamed_run(request, text_run, tmp_path_factory):
    """A run whose 4,000 tokens fill its buffer several times. The patches stay active during the tests."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("sae.runs.stream_setup.MIN_DEFAULT_SAMPLES", 1)
        monkeypatch.setattr("sae.lm.token_pipeline.BATCH_TOKENS", {"cpu": 1024, "accelerator": 1024})
        yield sae.train(
            model=text_run.folder.parent / "lm",
            text=text_run.folder.parent / "text.txt",
            tokens=4000,
            stream=True,
            eval_rows=200,
            buffer_rows=1000,
            batch=128,
            latents=32,
            l0=3,
            out=tmp_path_factory.mktemp("streamed_run"),
            quiet=True,
            **request.param,
        )


def test_streamed_run_reuses_all_tokens_except_eval_rows(streamed_run):
    assert streamed_run.history[-1]["samples"] == 8 * 3800
    assert streamed_run.metrics["training_rows"] == 3800
    assert streamed_run.metrics["explained_variance"] > 0.3


def test_streamed_run_writes_no_cache(streamed_run):
    assert not (streamed_run.folder / "cache").exists()


def test_streamed_run_attaches_to_model(streamed_run):
    assert sae.attach(streamed_run.folder).active("café")


def test_saved_config_reproduces_streamed_run(streamed_run):
    repeated_run = sae.train(config=streamed_run.folder / "config.toml", quiet=True)

    assert torch.equal(repeated_run.sae.w_dec, streamed_run.sae.w_dec)


def test_train_raises_when_stream_is_combined_with_data():
    with pytest.raises(sae.UserError, match="already captured"):
        sae.train(torch.randn(100, 4), stream=True)


def test_streamed_run_report_has_text_examples(streamed_run):
    page = (streamed_run.folder / "report.html").read_text(encoding="utf-8")

    assert "context_levels" in page.replace(BROWSER_SCRIPT, "")
    assert "promoted_string_ids" in page.replace(BROWSER_SCRIPT, "") or streamed_run.sae.layout.is_transcoder


@pytest.fixture
def stream_settings(text_run):
    directory = text_run.folder.parent
    capture_settings = {"model": directory / "lm", "site": 1, "text": directory / "text.txt", "stream": True}
    return capture_settings | {"latents": 32, "l0": 3, "batch": 512, "quiet": True}


def test_stream_has_rows_and_tokens_of_cache(stream_settings, tmp_path, monkeypatch):
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 1024)
    settings = {name: stream_settings[name] for name in ("model", "site", "text")} | {"tokens": 2500}
    cache = sae.cache(**settings, out=tmp_path / "cache", quiet=True)
    source = CaptureStream(CaptureConfig.from_dict(settings), SINGLE_PROCESS, torch.device("cpu"), legacy=False)

    window = source.read_window(10_000)
    rows = torch.empty(window.row_count, cache.width, dtype=torch.bfloat16)
    list(source.compute_rows(window, rows))

    assert torch.equal(rows.float(), cache[:])
    assert np.array_equal(window.get_row_tokens(), cache.tokens.read_tokens(np.arange(2500)))
    assert source.read_window(1) is None


def test_stream_reuses_text_that_ends_within_buffer(stream_settings, text_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("sae.runs.stream_setup.MIN_DEFAULT_SAMPLES", 1)
    row_count = len(sae.open_activations(text_run.folder / "cache"))

    run = sae.train(**stream_settings, tokens=10**9, out=tmp_path / "run", report=False)

    assert f"The text ended after {row_count:,} of" in capsys.readouterr().err
    assert run.history[-1]["samples"] == 8 * (row_count - row_count // 10)
    assert torch.equal(sae.train(config=run.folder / "config.toml", quiet=True).sae.w_dec, run.sae.w_dec)


def test_stream_without_tokens_records_bound_on_rows_read(stream_settings, monkeypatch):
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 1024)
    row_counts = []
    compute_rows = CaptureStream.compute_rows

    def count_and_compute_rows(self, window, out):
        row_counts.append(window.row_count)
        return compute_rows(self, window, out)

    monkeypatch.setattr(CaptureStream, "compute_rows", count_and_compute_rows)

    run = sae.train(**stream_settings, samples=2000, eval_rows=100, buffer_rows=1000)

    assert 0 <= run.sae.origin["token_count"] - sum(row_counts) <= 1024


def test_stream_raises_when_text_ends_after_first_window(stream_settings, monkeypatch):
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 1024)

    with pytest.raises(sae.UserError, match=r"The data ran out .* lower --tokens and --samples"):
        sae.train(**stream_settings, samples=10**5, buffer_rows=1000)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"dtype": "int8", "tokens": 100}, "stores none"),
        ({"stream": False, "buffer_rows": 9}, "only with --stream"),
        ({"tokens": 10**13, "buffer_rows": 10**13}, "Lower --buffer-rows"),
    ],
)
def test_train_rejects_invalid_stream_setting(stream_settings, settings, message):
    with pytest.raises(sae.UserError, match=message):
        sae.train(**stream_settings | settings)
