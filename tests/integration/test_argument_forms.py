"""Alternative forms of arguments, and the options and names of custom architectures."""

import json
import tomllib

import numpy as np
import pytest
import torch

import sae
from sae.models import get_architecture
from sae.models.base import ARCHITECTURES
from tests.helpers.factories import FAST_TRAIN_KWARGS

TRAIN_KWARGS = FAST_TRAIN_KWARGS | {"samples": 2048, "report": False}


@pytest.fixture
def custom_architecture():
    class Custom(get_architecture("l1"), name="custom"):
        OPTIONS = {"limit": 1.0, "table": {}, "lr": 1, "runs": 1, "device": "a"}  # noqa: RUF012

    yield Custom
    del ARCHITECTURES["custom"]


def test_superposition_is_attribute_of_package(monkeypatch):
    monkeypatch.delitem(vars(sae), "superposition", raising=False)

    assert callable(sae.superposition.overlaps)


def test_train_takes_output_directory_as_second_argument(activations, tmp_path):
    assert sae.train(activations, tmp_path / "run", **TRAIN_KWARGS).folder == tmp_path / "run"


def test_save_takes_file_keyword(trained_run, tmp_path):
    sae.save(trained_run.sae, file=tmp_path / "copy.safetensors")

    assert torch.equal(sae.load(tmp_path / "copy.safetensors").w_dec, trained_run.sae.w_dec.cpu())


def test_rows_accepts_scientific_notation(trained_run, activations, run_cli, tmp_path):
    np.save(tmp_path / "x.npy", activations)
    expected = sae.evaluate(trained_run.folder, activations, rows=1000)

    output = run_cli("eval", trained_run.folder, "--data", tmp_path / "x.npy", "--rows", "1e3", "--json")

    assert json.loads(output)["explained_variance"] == pytest.approx(expected["explained_variance"])
    assert sae.evaluate(trained_run.folder, activations, rows=1e3)["l0"] == expected["l0"]
    with pytest.raises(SystemExit, match="2"):
        run_cli("report", trained_run.folder, "--rows", "1.5")


def test_column_selects_activations_in_train_resume_report_and_eval(activations, run_cli, tmp_path):
    import datasets

    columns = {"wide": activations[:3000].tolist(), "narrow": activations[:3000, :16].tolist()}
    datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / "dataset")

    run = sae.train(tmp_path / "dataset", out=tmp_path / "run", column="narrow", **TRAIN_KWARGS)
    resumed_run = sae.train(out=run.folder, resume=True, quiet=True)
    output = run_cli("eval", run.folder, "--data", tmp_path / "dataset", "--column", "narrow", "--json")

    assert run.sae.width == resumed_run.sae.width == 16
    assert json.loads(output)["l0"] == pytest.approx(sae.evaluate(run.folder, activations[:3000, :16])["l0"])
    assert sae.report(run.folder, quiet=True).exists()


def test_custom_options_survive_config_file(custom_architecture, activations, tmp_path):
    options = {"limit": None, "table": {"a": [1, None]}, "lr": 5, "runs": 3}
    run = sae.train(activations, out=tmp_path / "run", arch="custom", options=options, **TRAIN_KWARGS)
    config_path = run.folder / "config.toml"

    resumed_run = sae.train(activations, out=run.folder, config=config_path, resume=True, quiet=True)

    assert resumed_run.sae.options == options | {"device": "a"}
    assert tomllib.loads(config_path.read_text(encoding="utf-8"))["lr"] == run.config.lr != 5


@pytest.mark.parametrize("name, value", [("limit", None), ("table", {1: 2}), ("lr", 2), ("runs", 2), ("device", "b")])
def test_resume_rejects_changed_custom_option(name, value, custom_architecture, activations, tmp_path):
    settings = TRAIN_KWARGS | {"out": tmp_path / "run", "arch": "custom", "resume": True}
    sae.train(activations, **settings)

    with pytest.raises(sae.UserError, match=f"{name} was"):
        sae.train(activations, options={name: value}, **settings)


def test_class_without_name_is_usable_as_base_but_not_saved_or_trained(activations, tmp_path):
    class Base(get_architecture("l1")):
        pass

    assert Base not in ARCHITECTURES.values()
    for model in (Base(32, 64), sae.SAE(32, 64)):
        assert model(activations[:2]).shape == (2, 32)
        with pytest.raises(sae.UserError, match="no architecture name"):
            sae.train(activations, init=model, **TRAIN_KWARGS)
        with pytest.raises(sae.UserError, match="no architecture name"):
            sae.save(model, tmp_path / "sae.safetensors")
