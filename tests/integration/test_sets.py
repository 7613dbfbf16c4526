"""Runs with `per_site` or `transcoders`: one SAE per site from one pass of the model."""

import json
import shutil
import tomllib

import pytest
import torch

import sae
from sae.cli.summary import format_summary
from sae.lm.capture import ActivationCapture
from sae.training.trainer import DivergenceError, Trainer
from tests.helpers.interrupts import retry_until_finished
from tests.helpers.resume_checks import assert_runs_identical

TOKEN_COUNT = 3000
TRAIN_KWARGS = {"latents": 200, "l0": 3, "samples": 6000, "batch": 200, "dead_after": 800, "quiet": True}
"""30 steps, with resampling and the absorption penalty."""
STREAM_KWARGS = {"stream": True, "buffer_rows": 1000, "eval_rows": 200}
SOURCES = {"cached": {}, "streamed": STREAM_KWARGS}
BLOCK_NAMES = ["0", "1", "2"]
MLP_INPUT_NAMES = [f"blocks.{index}.mlp.hook_in" for index in range(3)]


@pytest.fixture(scope="module", autouse=True)
def small_model_batches():
    """Make a stream span several windows."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("sae.lm.token_pipeline.BATCH_TOKENS", {"cpu": 1024, "accelerator": 1024})
        yield


@pytest.fixture(scope="module")
def capture_kwargs(text_run):
    directory = text_run.folder.parent
    return {"model": directory / "lm", "text": directory / "text.txt", "tokens": TOKEN_COUNT}


@pytest.fixture(scope="module")
def per_site_runs(capture_kwargs, tmp_path_factory):
    """A run with `site="all"` for each of `SOURCES`."""
    return {
        name: sae.train(
            site="all", per_site=True, out=tmp_path_factory.mktemp(name), **capture_kwargs, **TRAIN_KWARGS, **source
        )
        for name, source in SOURCES.items()
    }


@pytest.fixture(scope="module")
def cached_run(per_site_runs):
    return per_site_runs["cached"]


@pytest.fixture
def site_arrays(activations):
    """Two sites of different widths."""
    return {"narrow": activations[:4000, :8], "wide": activations[:4000, 8:]}


def assert_saes_equal(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("source", SOURCES)
def test_per_site_members_equal_saes_trained_alone(per_site_runs, capture_kwargs, source, tmp_path):
    run = per_site_runs[source]

    assert list(run.sae) == BLOCK_NAMES
    for name in BLOCK_NAMES:
        sae.train(site=name, out=tmp_path / name, report=False, **capture_kwargs, **TRAIN_KWARGS, **SOURCES[source])
        assert_runs_identical(run.folder / name, tmp_path / name)
        assert any(record["event"] == "resample" for record in run.runs[name].history)


@pytest.mark.parametrize("source, skip", [("cached", True), ("streamed", False)])
def test_per_layer_member_equals_transcoder_trained_alone(capture_kwargs, source, skip, tmp_path):
    settings = capture_kwargs | TRAIN_KWARGS | SOURCES[source] | {"skip": skip, "report": False}

    run = sae.train(transcoders="per-layer", out=tmp_path / "set", **settings)

    expected = sae.train(site="h.1.mlp:input", target_site="h.1.mlp", out=tmp_path / "alone", **settings)
    assert list(run.sae) == MLP_INPUT_NAMES
    assert (run.sae[1].w_skip is not None) == skip
    assert_saes_equal(sae.load(tmp_path / "set")[1], expected.sae)


def test_cross_layer_run_captures_every_mlp_and_repeats_from_its_config(capture_kwargs, tmp_path):
    settings = capture_kwargs | TRAIN_KWARGS | STREAM_KWARGS

    run = sae.train(transcoders="cross-layer", out=tmp_path, **settings)

    model = sae.load(tmp_path)
    assert isinstance(model, sae.CrossLayerTranscoder)
    assert [site.site for site in model.origin_record.inputs] == MLP_INPUT_NAMES
    assert [site.module for site in model.origin_record.targets] == ["h.0.mlp", "h.1.mlp", "h.2.mlp"]
    assert_saes_equal(sae.train(config=tmp_path / "config.toml", quiet=True).sae, run.sae)


@pytest.mark.parametrize("source", SOURCES)
def test_per_site_run_computes_each_token_once(capture_kwargs, source, tmp_path, monkeypatch):
    row_counts = []
    capture_batch = ActivationCapture.capture_batch

    def count_rows(self, batch):
        row_counts.append(batch.row_count)
        return capture_batch(self, batch)

    monkeypatch.setattr(ActivationCapture, "capture_batch", count_rows)

    sae.train(site="all", per_site=True, out=tmp_path, **capture_kwargs, **TRAIN_KWARGS, **SOURCES[source])

    assert sum(row_counts) == TOKEN_COUNT


@pytest.mark.parametrize("source", SOURCES)
def test_interrupted_set_resumes_exactly(per_site_runs, capture_kwargs, source, interrupt_at_steps, tmp_path):
    expected = per_site_runs[source]
    settings = capture_kwargs | TRAIN_KWARGS | SOURCES[source]
    interrupt_at_steps(7, 23)

    with pytest.raises(KeyboardInterrupt):
        sae.train(site="all", per_site=True, out=tmp_path, **settings)
    with pytest.raises(sae.UserError, match="--resume"):
        sae.load(tmp_path)
    with pytest.raises(sae.UserError, match=r"l0 was 3\.0, and is now 4\.0"):
        sae.train(out=tmp_path, resume=True, l0=4, quiet=True)
    run, interruption_count = retry_until_finished(sae.train, out=tmp_path, resume=True, report=False, quiet=True)

    assert interruption_count == 1
    for name in BLOCK_NAMES:
        assert_runs_identical(tmp_path / name, expected.folder / name)
    assert run.metrics == expected.metrics
    assert sae.train(out=tmp_path, resume=True, quiet=True).metrics == expected.metrics


def test_member_config_repeats_that_member_alone(per_site_runs):
    run = per_site_runs["streamed"]

    repeated_run = sae.train(config=run.folder / "2" / "config.toml", quiet=True)

    assert_saes_equal(repeated_run.sae, run.sae[2])


def test_member_config_names_its_site_of_multi_site_cache(cached_run, tmp_path):
    run = sae.train(cached_run.folder / "cache", per_site=True, out=tmp_path, report=False, **TRAIN_KWARGS)

    repeated_run = sae.train(config=tmp_path / "1" / "config.toml", quiet=True)

    assert_saes_equal(run.sae, cached_run.sae)
    assert_saes_equal(repeated_run.sae, run.sae[1])


def test_per_site_derives_defaults_from_each_width(site_arrays, tmp_path):
    settings = {"samples": 2000, "quiet": True, "report": False}

    run = sae.train(site_arrays, per_site=True, out=tmp_path, **settings)

    assert [member.latents for member in run.sae.values()] == [64, 192]
    assert_saes_equal(run.sae[1], sae.train(site_arrays["wide"], **settings).sae)
    assert "latents" not in tomllib.loads((tmp_path / "config.toml").read_text())


def test_diverged_member_does_not_stop_others(site_arrays, tmp_path, monkeypatch):
    train_step = Trainer.train_step

    def diverge_at_narrow_site(self, batch):
        if batch.shape[1] == 8 and self.step_count == 5:
            raise DivergenceError(self.step_count)
        return train_step(self, batch)

    monkeypatch.setattr(Trainer, "train_step", diverge_at_narrow_site)

    with pytest.raises(sae.UserError, match=r"diverged at these sites: 0\."):
        sae.train(site_arrays, per_site=True, out=tmp_path, **TRAIN_KWARGS)

    assert_saes_equal(sae.load(tmp_path / "1"), sae.train(site_arrays["wide"], **TRAIN_KWARGS).sae)
    assert (tmp_path / "report.html").exists()


def test_cache_command_expands_all(capture_kwargs, run_cli, tmp_path):
    source_flags = ["--model", capture_kwargs["model"], "--text", capture_kwargs["text"], "--tokens", 200]

    run_cli("cache", *source_flags, "--site", "all", "--out", tmp_path)

    assert [site.site for site in sae.open_activations(tmp_path).origin_record.sites] == BLOCK_NAMES


def test_eval_command_reports_set_and_members(cached_run, run_cli):
    cache_directory = cached_run.folder / "cache"
    row_count = cached_run.runs["0"].config.eval_rows
    arguments = ("eval", cached_run.folder, "--data", cache_directory, "--rows", row_count)

    metrics = json.loads(run_cli(*arguments, "--json"))

    assert metrics["explained_variance"] == cached_run.metrics["explained_variance"]
    assert metrics["l0"] == pytest.approx(sum(member["l0"] for member in metrics["members"].values()))
    assert metrics["members"]["1"] == sae.evaluate(cached_run.folder / "1", cache_directory / "1", rows=row_count)
    assert "site  explained_variance" in run_cli(*arguments)


def test_set_summary_has_one_line_per_site(cached_run):
    heading, header, *site_lines, verdict_line, report_line = format_summary(cached_run).splitlines()

    assert f"explained_variance: {cached_run.metrics['explained_variance']:.4g}" in heading
    assert header.split()[-2:] == ["ce_increase", "verdict"]
    assert [line.split()[0] for line in site_lines] == BLOCK_NAMES
    assert verdict_line.endswith("of 3 sites passed every check.")
    assert report_line == f"Report: {cached_run.folder / 'report.html'}"


def test_evaluate_rejects_data_without_sites_of_set(cached_run):
    cache_directory = cached_run.folder / "cache"

    with pytest.raises(sae.UserError, match="evaluate one member"):
        sae.evaluate(cached_run.folder, cache_directory / "0")
    with pytest.raises(sae.UserError, match="different order"):
        sae.evaluate(cached_run.folder, [cache_directory / name for name in reversed(BLOCK_NAMES)])


def test_report_regenerates_set_and_member_pages(cached_run, tmp_path):
    directory = shutil.copytree(cached_run.folder, tmp_path / cached_run.folder.name)
    (directory / "report.html").unlink()

    set_page = sae.report(directory, quiet=True).read_bytes()
    member_page = sae.report(directory / "1", quiet=True).read_text(encoding="utf-8")

    assert set_page == (cached_run.folder / "report.html").read_bytes()
    assert f"of {TOKEN_COUNT:,} rows" in member_page
    with pytest.raises(sae.UserError, match="pass one member"):
        sae.report(directory, rows=100)


@pytest.mark.parametrize("format_name", ["sae", "saelens"])
def test_export_writes_one_directory_per_member(cached_run, format_name, tmp_path):
    x = sae.open_activations(cached_run.folder / "cache")[:50]

    sae.export(cached_run.folder, format_name, tmp_path)

    for name, columns in zip(BLOCK_NAMES, x.chunk(3, dim=1), strict=True):
        torch.testing.assert_close(sae.load(tmp_path / name)(columns), cached_run.sae[name](columns))
    torch.testing.assert_close(sae.load(tmp_path)(x), cached_run.sae(x))


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"transcoders": "per-layer", "site": 1}, "--site does not apply"),
        ({"transcoders": "cross-layer", "per_site": True}, "--per-site"),
        ({"per_site": True, "site": "all", "target_site": "h.0.mlp"}, "3 inputs and 1 targets"),
        ({"per_site": True, "site": "all", "init": "run"}, "--init applies to one SAE"),
    ],
)
def test_train_rejects_conflicting_set_settings(capture_kwargs, settings, message, tmp_path):
    with pytest.raises(sae.UserError, match=message):
        sae.train(out=tmp_path, **capture_kwargs, **settings)

    assert not list(tmp_path.iterdir())


def test_per_layer_transcoders_reject_data_without_target(site_arrays):
    with pytest.raises(sae.UserError, match="has no target"):
        sae.train(site_arrays, transcoders="per-layer")


def test_sweep_rejects_set(site_arrays):
    with pytest.raises(sae.UserError, match="cannot be combined"):
        sae.sweep(site_arrays, per_site=True, l0=[1, 2])
