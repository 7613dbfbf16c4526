"""`sae.sweep` and `sae sweep`."""

import json
import re

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import sae
from sae.cli.summary import format_summary
from sae.data import buffer
from sae.training.step import FusedStep
from tests.helpers.factories import FAST_TRAIN_KWARGS


def test_sweep_run_equals_single_run_from_its_saved_config(run_cli, activations, tmp_path):
    data_path = tmp_path / "x.npy"
    sweep_directory = tmp_path / "sweep"
    np.save(data_path, activations)
    grid = ["--arch", "topk", "jumprelu", "--latents", 32, 48, "--seed", 1, 2, "--bandwidth", 0.3]

    output = run_cli("sweep", "--data", data_path, *grid, "--samples=4096", "--device=cpu", "--out", sweep_directory)

    table = json.loads((sweep_directory / "sweep.json").read_text())["runs"]
    _, header, *run_lines, verdict_line, report_line = output.splitlines()
    assert [line.split()[0] for line in run_lines] == [row["run"] for row in table]
    assert header.split() == ["run", "explained_variance", "l0", "dead_fraction", "shrinkage_centred", "verdict"]
    assert re.search("Needs attention: .*Reconstruction", run_lines[0])
    healthy_count = sum(line.endswith("Healthy") for line in run_lines)
    assert verdict_line == f"Needs attention: {healthy_count} of 8 runs passed every check."
    assert report_line == f"Report: {sweep_directory / 'report.html'}"
    assert len(table) == 8
    assert table[-1]["run"] == "jumprelu_latents-48_seed-2"
    assert len({row["explained_variance"] for row in table}) == 8
    for row in table:
        run_directory = sweep_directory / row["run"]
        expected = sae.train(config=run_directory / "config.toml", quiet=True)
        assert_close(sae.load(run_directory).state_dict(), expected.sae.state_dict(), rtol=0, atol=0)
        assert row["explained_variance"] == expected.metrics["explained_variance"]


def test_sweep_trains_all_runs_on_one_pass_over_stream(activations, monkeypatch):
    monkeypatch.setattr(buffer, "STREAM_BUFFER_BYTES", 1)
    settings = FAST_TRAIN_KWARGS | {"l0": [2, 6], "samples": 39_000, "eval_rows": 1000}

    sweep = sae.sweep(iter(activations.split(500)), **settings)

    assert [run.history[-1]["samples"] for run in sweep.runs.values()] == [39_000, 39_000]
    assert sweep.runs["l0-2"].metrics["l0"] < sweep.runs["l0-6"].metrics["l0"]


def test_sweep_finishes_other_runs_when_one_diverges(activations, tmp_path, monkeypatch, capsys):
    original_update_weights = FusedStep.update_weights

    def inject_nan_into_smaller_sae(self, x, *args, **kwargs):
        if self.model.latents == 8:
            x = x * torch.nan
        return original_update_weights(self, x, *args, **kwargs)

    monkeypatch.setattr(FusedStep, "update_weights", inject_nan_into_smaller_sae)

    sweep = sae.sweep(activations, out=tmp_path, **FAST_TRAIN_KWARGS | {"latents": [8, 16]})

    assert "diverged" in sweep.table[0]["error"]
    assert "latents-8: Training diverged" in capsys.readouterr().err
    assert list(sweep.runs) == ["latents-16"]
    assert re.search(r"latents-8 +Needs attention: Training diverged", format_summary(sweep))
    assert [path.parent.name for path in tmp_path.glob("*/sae.safetensors")] == ["latents-16"]


@pytest.mark.parametrize(
    "settings, expected_message",
    [
        ({}, "nothing to sweep"),
        ({"l0": np.array([4, 4.0])}, "twice"),
        ({"l0": []}, "empty list"),
        ({"batch": [8, 16], "l0": [2, 3]}, "batch must be an integer"),
        ({"arch": ["l1", "gated"], "auxk": 1}, "--auxk does not apply"),
        ({"arch": ["l1", "topq"]}, "Did you mean 'topk'"),
        ({"arch": ["l1", "topk"], "l0": 2.5}, "integer"),
    ],
)
def test_sweep_rejects_invalid_settings_before_writing(settings, expected_message, activations, tmp_path):
    with pytest.raises(sae.UserError, match=expected_message):
        sae.sweep(activations, out=tmp_path / "sweep", **FAST_TRAIN_KWARGS | settings)

    assert not (tmp_path / "sweep").exists()
