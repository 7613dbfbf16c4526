"""Smoke tests of `scripts/`. The scripts use internal names, so a rename can break them without any other failure.

`compile_kernels.py`, `fuzz_readers.py` and `kill_and_resume.py` also run in the GPU and integration tests.
"""

import ast
import importlib
import json
import re
import runpy
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

import sae
from sae.data.cache import CacheWriter
from sae.origin import SiteOrigin
from tests.helpers.files import REPOSITORY_ROOT

SCRIPTS_DIRECTORY = REPOSITORY_ROOT / "scripts"
SCRIPT_NAMES = sorted(path.relative_to(SCRIPTS_DIRECTORY).as_posix() for path in SCRIPTS_DIRECTORY.rglob("*.py"))
OPTIONAL_PACKAGES = {"triton", "sae_lens", "sparsify", "transformer_lens"}
TINY_SETTINGS = {"latents": 64, "l0": 3, "samples": 4096}
TINY_FLAGS = [f"--{name}={value}" for name, value in TINY_SETTINGS.items()]

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Several scripts read /proc or set resource limits.")


@pytest.fixture(autouse=True)
def add_scripts_to_import_path(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPTS_DIRECTORY)


@pytest.fixture(scope="module")
def cache_directory(activations, tmp_path_factory):
    directory = tmp_path_factory.mktemp("scripts") / "cache"
    writer = CacheWriter(directory)
    writer.add_batch({"activations": activations[:4096]})
    writer.finalize(SiteOrigin(tokens=False))
    return directory


@pytest.fixture
def run_script(monkeypatch, capsys):
    """A function that runs a script as `__main__` in this process and returns its stdout."""

    def run_as_main(script_name, *arguments):
        monkeypatch.setattr(sys, "argv", [script_name, *map(str, arguments)])
        runpy.run_path(str(SCRIPTS_DIRECTORY / script_name), run_name="__main__")
        return capsys.readouterr().out

    return run_as_main


def import_script(script_name):
    try:
        return importlib.import_module(script_name.removesuffix(".py").replace("/", "."))
    except ModuleNotFoundError as error:
        if error.name not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"{error.name} is not installed.")


def read_source(script_name):
    return (SCRIPTS_DIRECTORY / script_name).read_text(encoding="utf-8")


def parse_call_counts(output):
    return [int(count) for count in re.findall(r"(\d+) calls", output)]


@pytest.mark.parametrize("script_name", SCRIPT_NAMES)
def test_script_imports_and_has_docstring(script_name):
    assert import_script(script_name).__doc__


@pytest.mark.parametrize("script_name", [name for name in SCRIPT_NAMES if '"__main__"' in read_source(name)])
def test_script_prints_help(script_name, run_script, capsys):
    import_script(script_name)

    with pytest.raises(SystemExit) as exit_info:
        run_script(script_name, "--help")

    assert exit_info.value.code == 0
    assert "usage:" in capsys.readouterr().out


@pytest.mark.parametrize("script_name", SCRIPT_NAMES)
def test_script_refers_only_to_existing_attributes_of_imported_names(script_name):
    """Covers `module.name` and `Class.name` in the functions that are too slow to run here."""
    script_globals = vars(import_script(script_name))
    tree = ast.parse(read_source(script_name))
    import_nodes = [node for node in tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    imported_names = {alias.asname or alias.name for node in import_nodes for alias in node.names}
    assigned_names = {node.arg for node in ast.walk(tree) if isinstance(node, ast.arg)}
    assigned_names |= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}

    missing_names = [
        ast.unparse(node)
        for node in ast.walk(tree)
        if isinstance(node, ast.Attribute)
        and isinstance(node.value, ast.Name)
        and node.value.id in imported_names - assigned_names
        and not hasattr(script_globals[node.value.id], node.attr)
    ]

    assert missing_names == []


def test_checkpoint_cost_times_every_patched_function(run_script, cache_directory):
    output = run_script("checkpoint_cost.py", cache_directory, "--samples=1024", "--checkpoint-every=1e-6")

    call_counts = parse_call_counts(output)
    assert len(call_counts) == 5
    assert min(call_counts) > 0


def test_dashboard_cost_times_every_patched_function(cache_directory, tmp_path, capsys):
    dashboard_cost = import_script("dashboard_cost.py")

    dashboard_cost.print_logging_cost("cache", cache_directory, out=tmp_path / "run", **TINY_SETTINGS)
    dashboard_cost.print_report_cost(tmp_path / "run", cache_directory, row_count=1000)

    output = capsys.readouterr().out
    call_counts = parse_call_counts(output)
    assert len(call_counts) == 5
    assert min(call_counts) > 0
    assert "page, MB:" in output


@pytest.mark.parametrize("use_dense", [False, True])
def test_crossover_times_requested_code_path(use_dense, monkeypatch):
    crossover = import_script("crossover.py")
    step_outputs = []
    monkeypatch.setattr(crossover, "measure_median_ms", lambda run_step, *_, **__: step_outputs.append(run_step()))
    x = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))

    # At each density the backend itself would choose the other code path.
    crossover.measure_step_ms(x, latent_count=32, density=0.05 if use_dense else 0.5, use_dense=use_dense)

    assert [output.used_dense_backend for output in step_outputs] == [use_dense]


@pytest.mark.parametrize("arch, selection", [("l1", "select_threshold"), ("topk", "select_topk")])
def test_rounding_effect_trains_through_every_rounding_operation(arch, selection, cache_directory, monkeypatch):
    rounding_effect = import_script("rounding_effect.py")
    spies = []
    for name in (selection, "compute_residual", "apply_factored_gradient"):
        spy = Mock(wraps=getattr(rounding_effect.RoundingBackend(), name))
        monkeypatch.setattr(rounding_effect.RoundingBackend, name, spy)
        spies.append(spy)
    monkeypatch.setattr(sys, "argv", ["rounding_effect.py", str(cache_directory), arch, *TINY_FLAGS])

    rounding_effect.main()

    assert all(spy.called for spy in spies)


def test_scaling_counts_no_bytes_in_single_process(cache_directory):
    byte_counts = import_script("scaling.py").count_exchanged_bytes(cache_directory, **TINY_SETTINGS)

    assert byte_counts.total() == 0


def test_scaling_predicts_speedup_of_each_shape(run_script):
    assert run_script("scaling.py").count("64 GPUs") == 3


def test_loader_rate_reads_cache(run_script, cache_directory):
    assert "GB/s" in run_script("loader_rate.py", cache_directory, torch.get_num_threads())


def test_peak_memory_writes_readable_cache(tmp_path, monkeypatch):
    peak_memory = import_script("peak_memory.py")
    monkeypatch.setattr(peak_memory, "ROWS_PER_BATCH", 100)

    peak_memory.write_cache(tmp_path / "cache", row_count=200)

    assert len(sae.open_activations(tmp_path / "cache")) == 200


@pytest.mark.parametrize("name", ["pytorch", "plain"])
def test_compare_peers_trains_and_evaluates_pytorch_baseline(name, cache_directory):
    compare_peers = import_script("compare_peers.py")
    args = compare_peers.build_parser().parse_args(["run", str(cache_directory), "--latents=64", "--l0=3"])
    run = compare_peers.BaselineRun(args, name, "topk")
    untrained_metrics = run.evaluate()

    run.train_on(run.read_batches(20))

    assert run.evaluate()["explained_variance"] > untrained_metrics["explained_variance"]


@pytest.mark.parametrize("arch", ["l1", "topk"])
def test_wide_benchmark_creates_sae_with_requested_l0(arch):
    inputs = import_script("wide/inputs.py")

    model, x = inputs.create_sae_and_inputs(arch, inputs.Shape(width=16, latent_count=64, l0=4, row_count=500))

    assert (model.encode(x) > 0).sum().item() / len(x) == pytest.approx(4, rel=0.25)


def test_wide_benchmark_times_first_run_that_matches_peer_quality():
    training_jobs = import_script("wide/training_jobs.py")
    shape = training_jobs.Shape(width=8, latent_count=16, l0=2, row_count=2048)

    comparison = training_jobs.measure_layers(shape, transcoders=None).function

    assert comparison.quality.explained_variance >= comparison.peer_quality.explained_variance > 0
    assert comparison.quality.l0 == pytest.approx(comparison.peer_quality.l0, rel=0.03)


def test_wide_benchmark_row_names_are_unique():
    names = [case.name for case in import_script("wide/cases.py").list_cases("full")]

    assert len(set(names)) == len(names)


def test_wide_benchmark_continues_after_failed_row_and_ranks_rows_over_50_ms(run_script, tmp_path, monkeypatch):
    cases = import_script("wide/cases.py")
    results = import_script("wide/results.py")

    def create_result(seconds, peer_seconds):
        return results.JobResult([results.Comparison("peer", results.Cost(seconds, 1), results.Cost(peer_seconds, 1))])

    measurements = {
        "flaky": Mock(side_effect=[RuntimeError, create_result(1, 2)]),
        "slow": Mock(return_value=create_result(1, 0.5)),
        "short": Mock(return_value=create_result(0.01, 0.001)),
    }
    mock_cases = [cases.Case("eval", name, measure, is_large=False) for name, measure in measurements.items()]
    monkeypatch.setattr(cases, "list_cases", lambda _: mock_cases)
    wide_benchmark = import_script("wide_benchmark.py")
    monkeypatch.setattr(wide_benchmark, "warm_up", Mock())
    monkeypatch.setattr(sys, "argv", ["wide_benchmark.py", "run", str(tmp_path / "results.jsonl")])

    with pytest.raises(SystemExit, match="flaky"):
        wide_benchmark.main()
    wide_benchmark.main()
    output = run_script("wide_benchmark.py", "tables", tmp_path / "results.jsonl")

    assert [measure.call_count for measure in measurements.values()] == [2, 1, 1]
    assert output.splitlines()[-2:] == ["| slow | 1 s | **0.50x** | peer |", "| flaky | 1 s | 2.0x | peer |"]


def test_reproduce_writes_plot_and_metrics(run_script, tmp_path):
    output = run_script("reproduce.py", tmp_path / "plots", "overlaps")

    assert json.loads(output)["part"] == "overlaps"
    assert (tmp_path / "plots/overlaps.png").exists()


def test_wandb_sweep_trains_with_trial_config(run_script, monkeypatch):
    trial = SimpleNamespace(id="abc", config=SimpleNamespace(as_dict=lambda: {"data": "cache", "lr": 0.01}))
    monkeypatch.setattr("wandb.init", lambda: nullcontext(trial))
    monkeypatch.setattr(sae, "train", Mock())

    run_script("wandb_sweep.py", "--lr=0.01")

    sae.train.assert_called_once_with(data="cache", lr=0.01, out="runs/sweep-abc", wandb=trial)


def test_compare_baselines_prints_row_for_each_metric(run_script, cache_directory):
    pytest.importorskip("sae_lens")
    flags = ["--arch=jumprelu", "--components=16", "--latents=32", "--steps=20", "--batch=64", "--seeds", 1, 2]

    table_rows = run_script("compare_baselines.py", cache_directory, *flags).splitlines()[2:]

    assert [row.split("`")[3] for row in table_rows] == ["explained_variance", "l0", "dead_fraction"]
