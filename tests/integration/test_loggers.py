"""The data that wandb and TensorBoard receive, read from the files that their clients write. wandb runs offline."""

import json
import os
import shutil
import struct
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import wandb
import yaml
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from wandb.proto.wandb_internal_pb2 import Record

import sae
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.dashboards.loggers import Histogram, flatten_record
from sae.dashboards.tensorboard_logger import TensorBoardLogger
from tests.helpers.factories import FAST_TRAIN_KWARGS
from tests.helpers.files import REPOSITORY_ROOT

OFFLINE_ENVIRONMENT = {
    "WANDB_MODE": "offline",
    "WANDB_SILENT": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
}
WANDB_FILE_PATTERN = "wandb/offline-run-*/*.wandb"
LEVELDB_BLOCK_BYTES = 2**15
LEVELDB_HEADER_BYTES = 7
LEVELDB_FULL_FRAGMENT = 1
LEVELDB_LAST_FRAGMENT = 4


@pytest.fixture(scope="module", autouse=True)
def offline_wandb(tmp_path_factory):
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in list(os.environ):
            if name.startswith("WANDB_"):
                monkeypatch.delenv(name)
        for name, value in OFFLINE_ENVIRONMENT.items():
            monkeypatch.setenv(name, value)
        for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
            monkeypatch.setenv(name, str(tmp_path_factory.mktemp("wandb")))
        yield
        wandb.teardown()


@pytest.fixture(scope="module")
def logged_run(tmp_path_factory):
    dataset = sae.World(features=48, width=32, rows=40_000)
    run_directory = tmp_path_factory.mktemp("runs") / "org model"
    settings = FAST_TRAIN_KWARGS | {"samples": 30_000, "dead_after": 500}
    return sae.train(dataset, out=run_directory, wandb="team/project", tensorboard=True, **settings)


def read_wandb_records(directory):
    """Return the records of the .wandb file in `directory`, by type.

    The file is a LevelDB log of protocol buffers, for which the Python client has no reader.
    """
    (path,) = directory.glob(WANDB_FILE_PATTERN)
    content = path.read_bytes()
    records = defaultdict(list)
    payload = b""
    offset = LEVELDB_HEADER_BYTES
    while offset + LEVELDB_HEADER_BYTES <= len(content):
        remaining_block_bytes = -offset % LEVELDB_BLOCK_BYTES
        if remaining_block_bytes < LEVELDB_HEADER_BYTES:
            offset += remaining_block_bytes
        _checksum, length, fragment_type = struct.unpack_from("<IHB", content, offset)
        offset += LEVELDB_HEADER_BYTES
        payload += content[offset : offset + length]
        offset += length
        if fragment_type in (LEVELDB_FULL_FRAGMENT, LEVELDB_LAST_FRAGMENT):
            record = Record.FromString(payload)
            record_type = record.WhichOneof("record_type")
            records[record_type].append(getattr(record, record_type))
            payload = b""
    return records


def parse_wandb_items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def get_model_artifact_entry(directory):
    (artifact,) = [artifact for artifact in read_wandb_records(directory)["artifact"] if artifact.type == "model"]
    (entry,) = artifact.manifest.contents
    return entry


def read_tensorboard_events(run_directory):
    return EventAccumulator(str(run_directory / "tensorboard"), {"scalars": 0, "histograms": 0}).Reload()


def group_metrics_by_step(history):
    metrics_by_step = defaultdict(dict)
    for record in history:
        metrics_by_step[record["step"]].update(flatten_record(record))
    return metrics_by_step


def raise_runtime_error(*_args, **_kwargs):
    raise RuntimeError("injected failure")


def test_history_contains_metrics_of_every_event(logged_run):
    names = {name for record in logged_run.history for name in flatten_record(record)}
    train_metrics = ("loss", "l0", "explained_variance", "shrinkage", "dead_fraction", "samples_per_second")
    assert names >= {f"train/{name}" for name in train_metrics}
    assert names >= {"resample/restarted", "eval/mcc", "eval/verdicts/found"}


def test_jsonl_log_equals_history(logged_run):
    assert read_metrics_log(logged_run.folder) == logged_run.history


def test_snapshots_track_recovery_and_firing_rates(logged_run):
    snapshots = [record for record in logged_run.history if record["event"] == "snapshot"]
    assert len(snapshots) == 10
    assert 0 < snapshots[0]["mean_max_cosine"] < snapshots[-1]["mean_max_cosine"] < 1
    assert snapshots[-1]["mean_max_cosine"] == pytest.approx(logged_run.metrics["mean_max_cosine"], abs=0.02)
    assert 50 < sum(snapshots[-1]["firing_rate_histogram"]["latents"]) <= 64


def test_wandb_logger_records_every_metric(logged_run):
    expected = group_metrics_by_step(logged_run.history)

    history = read_wandb_records(logged_run.folder)["history"]

    actual = {record.step.num: parse_wandb_items(record.item) for record in history}
    assert actual.keys() == expected.keys()
    for step, metrics in expected.items():
        for name, value in metrics.items():
            if isinstance(value, Histogram):
                assert actual[step][f"{name}.values"] == value.counts
                assert actual[step][f"{name}.bins"] == value.edges
            else:
                assert actual[step][name] == value


def test_wandb_logger_records_run_metadata(logged_run):
    records = read_wandb_records(logged_run.folder)

    wandb_run = records["run"][0]
    assert (wandb_run.entity, wandb_run.project, wandb_run.display_name) == ("team", "project", "org model")
    assert parse_wandb_items(wandb_run.config.update).items() >= {"latents": 64, "l0": 3, "arch": "l1"}.items()
    assert records["exit"][0].exit_code == 0


def test_wandb_logger_stores_sae_as_artifact(logged_run):
    entry = get_model_artifact_entry(logged_run.folder)
    assert Path(entry.local_path).read_bytes() == (logged_run.folder / entry.path).read_bytes()


def test_wandb_logger_stores_sae_when_output_directory_is_omitted(activations, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WANDB_DIR", str(tmp_path))

    run = sae.train(activations, wandb="project", **FAST_TRAIN_KWARGS)

    entry = get_model_artifact_entry(tmp_path)
    assert torch.equal(sae.load(entry.local_path).w_dec, run.sae.w_dec)


def test_wandb_logger_marks_interrupted_run_as_failed(activations, tmp_path, monkeypatch):
    def raise_keyboard_interrupt(*_args, **_kwargs):
        raise KeyboardInterrupt

    monkeypatch.setattr("sae.runs.runner.run_training_loop", raise_keyboard_interrupt)
    with pytest.raises(KeyboardInterrupt):
        sae.train(activations, out=tmp_path, wandb="project", **FAST_TRAIN_KWARGS)
    assert read_wandb_records(tmp_path)["exit"][0].exit_code == 1


def test_wandb_logger_creates_grouped_run_per_sweep_setting(activations, tmp_path):
    sweep = sae.sweep(activations, out=tmp_path, wandb="project", report=False, **FAST_TRAIN_KWARGS | {"l0": [2, 4]})

    first, second = [read_wandb_records(run.folder)["run"][0] for run in sweep.runs.values()]
    assert (first.display_name, parse_wandb_items(first.config.update)["l0"]) == ("l0-2", 2)
    assert (second.display_name, parse_wandb_items(second.config.update)["l0"]) == ("l0-4", 4)
    assert first.run_id != second.run_id
    assert first.run_group == second.run_group != ""


def test_wandb_sweep_script_logs_metric_when_started_by_agent(tmp_path):
    sweep_config = yaml.safe_load((REPOSITORY_ROOT / "configs/wandb-sweep.yaml").read_text())
    parameters = {
        name: search_space.get("value") or search_space.get("min") or search_space["values"][0]
        for name, search_space in sweep_config["parameters"].items()
    }
    parameters |= {"data": str(REPOSITORY_ROOT / parameters["data"]), "samples": 4096, "latents": 32, "eval_rows": 512}
    parameter_path = tmp_path / "trial.yaml"
    parameter_path.write_text(yaml.dump({name: {"value": value} for name, value in parameters.items()}))
    agent_environment = {"WANDB_SWEEP_ID": "s", "WANDB_RUN_ID": "trial", "WANDB_SWEEP_PARAM_PATH": str(parameter_path)}

    command = [sys.executable, REPOSITORY_ROOT / sweep_config["program"]]
    subprocess.run(command, cwd=tmp_path, env=os.environ | agent_environment, check=True)

    eval_record = read_metrics_log(tmp_path / "runs/sweep-trial")[-1]
    wandb_metrics = parse_wandb_items(read_wandb_records(tmp_path)["history"][-1].item)
    assert wandb_metrics[sweep_config["metric"]["name"]] == eval_record["mcc"]


def test_tensorboard_logger_records_every_metric(logged_run):
    events = read_tensorboard_events(logged_run.folder)

    for step, metrics in group_metrics_by_step(logged_run.history).items():
        for name, value in metrics.items():
            if isinstance(value, Histogram):
                (histogram,) = [event.histogram_value for event in events.Histograms(name) if event.step == step]
                assert histogram.bucket == value.counts
                assert histogram.bucket_limit == value.edges[1:]
            else:
                values_by_step = {event.step: event.value for event in events.Scalars(name)}
                assert values_by_step[step] == pytest.approx(value)


def test_loggers_continue_same_run_when_training_resumes(activations, tmp_path, interrupt_at_steps):
    outputs = {"out": tmp_path, "resume": True, "wandb": "project", "tensorboard": True, "report": False}
    interrupt_at_steps(10, 20)
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            sae.train(activations, **outputs, **FAST_TRAIN_KWARGS)
    # Simulate a process that was killed after logging step 20 but before saving its checkpoint.
    shutil.rmtree(tmp_path / "checkpoints/step-000000020")

    sae.train(activations, **outputs, **FAST_TRAIN_KWARGS)

    assert len({path.name for path in tmp_path.glob(WANDB_FILE_PATTERN)}) == 1
    logged_steps = [event.step for event in read_tensorboard_events(tmp_path).Scalars("train/l0")]
    assert logged_steps == list(range(1, 33))


def test_sweep_completes_with_one_warning_per_failed_logger(activations, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(TensorBoardLogger, "log", raise_runtime_error)
    monkeypatch.setattr(TensorBoardLogger, "finish", raise_runtime_error)
    monkeypatch.setattr("sae.runs.run_report.write_run_report", raise_runtime_error)
    settings = FAST_TRAIN_KWARGS | {"seed": [0, 1]}

    sweep = sae.sweep(activations, out=tmp_path, wandb="project", tensorboard=True, **settings)

    stderr = capsys.readouterr().err
    assert stderr.count("pip install wandb") == 1
    assert stderr.count("Logging to tensorboard has stopped: injected failure") == 1
    assert "No report was written" in stderr
    for run in sweep.runs.values():
        assert read_metrics_log(run.folder)[-1]["l0"] == run.metrics["l0"]
        assert torch.equal(sae.load(run.folder).w_dec, run.sae.w_dec)


def test_saved_config_omits_wandb(logged_run):
    assert "wandb" not in (logged_run.folder / "config.toml").read_text()


def test_config_file_cannot_enable_wandb(activations, tmp_path):
    config_path = tmp_path / "config.toml"
    config_path.write_text('wandb = "project"')
    with pytest.raises(sae.UserError, match="Unknown setting 'wandb'"):
        sae.train(activations, config=config_path)


@pytest.mark.parametrize(
    "options, message", [({"wandb": True}, "name of a project"), ({"tensorboard": True}, "Pass out=")]
)
def test_train_rejects_invalid_logger_options(activations, options, message):
    with pytest.raises(sae.UserError, match=message):
        sae.train(activations, **options)


def test_set_logs_all_members_to_one_dashboard_run(activations, tmp_path):
    sites = {"first": activations[:4000, :16], "second": activations[:4000, 16:]}

    run = sae.train(sites, per_site=True, out=tmp_path, wandb="project", tensorboard=True, **FAST_TRAIN_KWARGS)

    records = read_wandb_records(tmp_path)
    wandb_metrics = {record.step.num: parse_wandb_items(record.item) for record in records["history"]}
    tensorboard_events = read_tensorboard_events(tmp_path)
    for name, member_run in run.runs.items():
        expected = {record["step"]: record["l0"] for record in member_run.history if record["event"] == "train"}
        assert {step: wandb_metrics[step][f"{name}/train/l0"] for step in expected} == expected
        assert [event.step for event in tensorboard_events.Scalars(f"{name}/train/l0")] == list(expected)
        assert not [*member_run.folder.glob("wandb*"), *member_run.folder.glob("tensorboard")]
    assert wandb_metrics[max(wandb_metrics)]["eval/l0"] == run.metrics["l0"]
    (artifact,) = [artifact for artifact in records["artifact"] if artifact.type == "model"]
    artifact_paths = {entry.path for entry in artifact.manifest.contents}
    assert artifact_paths == {"set.json", "0/sae.safetensors", "1/sae.safetensors"}
