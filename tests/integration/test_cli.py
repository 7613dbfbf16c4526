"""The `sae` command, from its arguments to its output files."""

import json
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import numpy as np
import pytest

import sae
from sae.config.schemas import ARCH_OPTIONS, CaptureConfig, TrainConfig
from sae.config.user_settings import load_user_settings
from tests.helpers.files import REPOSITORY_ROOT
from tests.helpers.planted_saes import FEATURES, make_faulty_sae, make_hierarchical_data

SHORT_RUN_FLAGS = ["--samples", "2e3", "--device", "cpu"]
SMALL_RUN_FLAGS = ["--latents", 32, *SHORT_RUN_FLAGS]
SMALL_BENCH_FLAGS = ["--batch=64", "--width=32", "--latents=256", "--l0=4"]
SHIPPED_CONFIGS = sorted(REPOSITORY_ROOT.glob("configs/*.toml"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch, activations):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", activations[:2000])
    np.save("narrow.npy", activations[:2000, :5])
    Path("misspelled.toml").write_text("latnets = 4")
    Path("nested.toml").write_text("[latents]\nsize = 4")
    Path("broken.toml").write_text("latents 4")
    Path("my text.txt").write_text("Some words for a small model.\n" * 20)


@pytest.fixture
def capture_flags(tiny_lm_directory):
    return ["--model", tiny_lm_directory / "gpt2", "--site", 1, "--text", "my text.txt", "my text.txt"]


@pytest.fixture
def transcoder_metrics(run_cli, tiny_lm_directory):
    """Train a transcoder from text into the directory `transcoder`, and return its metrics."""
    capture = ["--model", tiny_lm_directory / "gpt2", "--text", "my text.txt"]
    sites = ["--site", "h.1.mlp:input", "--target-site", "h.1.mlp"]
    training = [*SMALL_RUN_FLAGS, "--skip", "--arch", "topk"]
    return json.loads(run_cli("train", *capture, *sites, *training, "--out", "transcoder", "--json"))


def read_sae_bytes(run_directory):
    return (Path(run_directory) / "sae.safetensors").read_bytes()


def test_version_flag_prints_package_version(run_cli, capsys):
    with pytest.raises(SystemExit) as exit_info:
        run_cli("--version")

    assert exit_info.value.code == 0
    assert capsys.readouterr().out == f"sae {sae.__version__}\n"


def test_parser_imports_no_third_party_package():
    program = "import sys, sae.cli; sae.cli.parser.build_parser().format_help(); print(*sys.modules)"

    modules = subprocess.check_output([sys.executable, "-c", program], cwd=REPOSITORY_ROOT, text=True).split()

    assert {"torch", "numpy", "rich", "tomli_w", "filelock"}.isdisjoint(modules)


def test_eval_reproduces_training_metrics_when_trained_from_text(run_cli, capture_flags):
    trained = json.loads(run_cli("train", *capture_flags, *SMALL_RUN_FLAGS, "--out", "run", "--json"))

    evaluated = json.loads(run_cli("eval", "run", "--data", "run/cache", "--rows", 120, "--device", "cpu", "--json"))

    assert evaluated.items() <= trained.items()
    assert evaluated["special_tokens"] == "excluded"
    assert sae.load("run").origin["module"] == "h.1"


def test_saved_config_reproduces_run_from_another_directory(run_cli, capture_flags, monkeypatch):
    run_cli("train", *capture_flags, *SMALL_RUN_FLAGS, "--out", "run")
    run_cli("cache", *capture_flags, "--shuffle", "--device", "cpu", "--out", "cache")
    assert Path("cache/shard-00000.safetensors").read_bytes() == Path("run/cache/shard-00000.safetensors").read_bytes()

    monkeypatch.chdir("cache")
    run_cli("train", "../run/config.toml", "--out", "../from_text")
    run_cli("train", "../run/config.toml", "--data", ".", "--out", "../from_cache")

    assert read_sae_bytes("../from_text") == read_sae_bytes("../run")
    assert read_sae_bytes("../from_cache") == read_sae_bytes("../run")


def test_eval_reproduces_training_metrics_of_transcoder(run_cli, transcoder_metrics):
    entire_cache = ["transcoder/cache"]
    separate_sites = ["transcoder/cache/h.1.mlp-input", "--target", "transcoder/cache/h.1.mlp"]
    for data in (entire_cache, separate_sites):
        evaluated = json.loads(run_cli("eval", "--rows=60", "--device=cpu", "--json", "--data", *data, "transcoder"))
        assert evaluated.items() <= transcoder_metrics.items()
    assert sae.load("transcoder").origin["targets"][0]["module"] == "h.1.mlp"


@pytest.mark.usefixtures("transcoder_metrics")
def test_saved_config_reproduces_transcoder(run_cli):
    run_cli("train", "--out", "repeated", "--data", "transcoder/cache", "transcoder/config.toml")

    assert read_sae_bytes("repeated") == read_sae_bytes("transcoder")


@pytest.mark.usefixtures("transcoder_metrics")
def test_transcoder_rejects_missing_or_swapped_sites(run_cli):
    with pytest.raises(SystemExit, match="describes a transcoder"):
        run_cli("train", "transcoder/config.toml", "--no-skip", "--data", "transcoder/cache/h.1.mlp", "--out", "run")
    with pytest.raises(SystemExit, match="different order"):
        run_cli(
            "eval", "--data", "transcoder/cache/h.1.mlp", "transcoder", "--target", "transcoder/cache/h.1.mlp-input"
        )


def test_config_is_read_when_it_follows_multi_value_flag(run_cli):
    for name in ("c.toml", "c.cfg"):
        Path(name).write_text("latents = 7\nsamples = 100\nauxk = 0.0")

    run_cli("train", "--data", "x.npy", "c.cfg", "--out", "run")
    run_cli("sweep", "--data", "x.npy", "--l0", 1, 2, "c.toml", "--out", "sweep")

    assert sae.load("run").latents == 7
    assert sae.load("sweep/l0-2").latents == 7


def test_crosscoder_trains_on_caches_of_two_models(run_cli, tiny_lm_directory):
    for family in ("gpt2", "llama"):
        run_cli("cache", "--model", tiny_lm_directory / family, "--site", 1, "--text", "my text.txt", "--out", family)

    output = run_cli("train", "--data", "gpt2", "llama", *SMALL_RUN_FLAGS, "--out", "run")
    run_cli("train", "run/config.toml", "--out", "repeated")

    assert "explained_variance_by_site" in output
    assert read_sae_bytes("repeated") == read_sae_bytes("run")
    with pytest.raises(SystemExit, match=r"width 16 to 16, but this SAE takes width 16 \+ 16"):
        run_cli("eval", "run", "--data", "gpt2", "--target", "llama")


def test_crosscoder_rejects_caches_of_different_tokens(run_cli, tiny_lm_directory):
    Path("other.txt").write_text("Some other words for a model.\n" * 20)
    for family, text in (("gpt2", "my text.txt"), ("llama", "other.txt")):
        run_cli("cache", "--model", tiny_lm_directory / family, "--site", 1, "--text", text, "--out", family)

    with pytest.raises(SystemExit, match="not captured on the same tokens"):
        run_cli("train", "--data", "gpt2", "llama", "--out", "run")


def test_train_keeps_cache_when_training_settings_are_invalid(run_cli, tiny_lm_directory):
    capture = ["--model", tiny_lm_directory / "gpt2", "--site=0", "--text=my text.txt"]

    with pytest.raises(SystemExit, match=r"--eval-rows.*with --data .*run.cache"):
        run_cli("train", *capture, "--eval-rows=1e4", "--out=run")

    assert len(sae.open_activations("run/cache")) == 600


def test_flags_override_config_with_byte_order_mark_and_crlf(run_cli):
    Path("settings").mkdir()
    text = 'data = "../x.npy"\n\narch = "L1"\ncoefficient = 2\nseed = 5\nlatents = 7\n'
    Path("settings/c.toml").write_text(text, encoding="utf-8-sig", newline="\r\n")

    output = run_cli("train", "settings/c.toml", *SMALL_RUN_FLAGS, "--l0", 2.5, "--out", "run")

    saved = tomllib.loads(Path("run/config.toml").read_text())
    unset_keys = {"coefficient", "init", "allow_mismatch", "data_seed", "checkpoint_every", *ARCH_OPTIONS}
    unset_keys |= {"stream", "buffer_rows", "per_site", "transcoders", "correct_drift"}
    unset_keys |= {"unmerge", "distill", "downstream_tokens", "kl_tokens"}
    assert saved.keys() == {"format", "data", *TrainConfig.get_field_names()} - unset_keys
    assert (saved["latents"], saved["l0"], saved["seed"], saved["samples"]) == (32, 2.5, 5, 2000)
    assert "explained_variance" in output


def test_train_prints_short_summary_when_many_checks_fail(run_cli):
    Path("world.toml").write_text("rows = 5000")

    lines = run_cli("train", "--data", "world.toml", "--samples", 512, "--out", "run").splitlines()

    assert len(lines) <= 16
    assert [line.split()[0] for line in lines[1:3]] == ["explained_variance", "l0"]
    assert any(line.startswith("- Recovery: failed.") for line in lines)
    assert "Healthy" not in "".join(lines)
    assert lines[-1] == f"Report: {Path('run/report.html')}"


def test_train_summary_calls_finished_good_run_healthy(run_cli, activations):
    np.save("planted.npy", activations)
    flags = ["--data", "planted.npy", "--latents", 64, "--l0", 3, "--samples", 200_000, "--out", "run", "--no-report"]

    output = run_cli("train", *flags)

    assert output.splitlines()[-2:] == ["Healthy: all 6 checks passed.", "Saved in run"]
    assert run_cli("train", *flags, "--resume") == output


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("train --data missing.npy", "missing.npy does not exist"),
        ("train", "nothing to train on"),
        ("train misspelled.toml --data x.npy", "'latnets' in misspelled.toml. Did you mean 'latents'"),
        ("train nested.toml --data x.npy", "latents must be an integer"),
        ("train broken.toml --data x.npy", "line 1"),
        ("train x.npy", "after --data"),
        ("train --data x.npy --arch topq", ": batchtopk"),
        ("train --data x.npy --l0 4 --coefficient 1", "Pass only one of them"),
        ("train --data x.npy --l0 300", "more than 256 latents"),
        ("train --data x.npy --batch 0", "at least 1"),
        ("train --data x.npy --lr nan", "must be a number"),
        ("train --data x.npy --latents 1e12", r"--latents \d+ would fit"),
        ("train --data x.npy --device abacus", "Cannot use the device"),
        ("train --data x.npy --tokens 5", "--tokens does not apply"),
        ("train --model m --text x", "--site is missing"),
    ],
)
def test_train_exits_without_output_when_arguments_are_invalid(run_cli, arguments, message):
    with pytest.raises(SystemExit, match=message):
        run_cli(*arguments.split(), "--out", "run")

    assert not Path("run").exists()


def test_eval_error_names_both_widths(run_cli, trained_run):
    with pytest.raises(SystemExit, match=r"narrow\.npy has width 5, but this SAE takes width 32"):
        run_cli("eval", trained_run.folder, "--data", "narrow.npy")


@pytest.mark.parametrize("arguments", ["train --data x.npy", "cache --model m --site 0 --text broken.toml"])
def test_command_does_not_overwrite_existing_output(run_cli, trained_run, arguments):
    run_directory = trained_run.folder
    expected = {path: path.read_bytes() for path in run_directory.glob("*.*")}

    for output_path in (run_directory, run_directory / "config.toml"):
        with pytest.raises(SystemExit, match="never overwritten"):
            run_cli(*arguments.split(), "--out", output_path)

    assert {path: path.read_bytes() for path in run_directory.glob("*.*")} == expected


def test_eval_prints_recovery_metrics(run_cli):
    x = make_hierarchical_data()
    sae.save(make_faulty_sae("absorbed"), "absorbed.safetensors")
    np.save("data.npy", x)
    np.save("features.npy", FEATURES)
    np.save("firing.npy", x > 0)
    command = ["eval", "absorbed.safetensors", "--data=data.npy", "--truth=features.npy", "--firing=firing.npy"]

    assert json.loads(run_cli(*command, "--json")) == sae.evaluate("absorbed.safetensors", x, FEATURES, firing=x)
    assert "0       absorbed  0, 1" in run_cli(*command, "--details")


def test_compare_prints_splits(run_cli):
    sae.save(make_faulty_sae("absorbed"), "absorbed.safetensors")
    sae.save(make_faulty_sae("merged"), "merged.safetensors")
    command = ["compare", "absorbed.safetensors", "merged.safetensors"]

    assert json.loads(run_cli(*command, "--json"))["split_fraction"] == 1 / 63
    assert "9       9, 63" in run_cli(*command, "--details")


def test_bench_reports_verified_kernels_and_measured_step_time(run_cli):
    step_count = 20
    start_time = time.perf_counter()
    metrics = json.loads(run_cli("bench", *SMALL_BENCH_FLAGS, f"--steps={step_count}", "--device=cpu", "--json"))
    elapsed_seconds = time.perf_counter() - start_time

    assert metrics["kernels"] == "fused"
    assert metrics["gradient_error"] < 1e-4
    # A step takes at least 10 microseconds, and the timed steps are part of the command's wall-clock time.
    assert 0.01 < metrics["training_step_ms"] < 1000 * elapsed_seconds / step_count
    assert 64 * step_count / elapsed_seconds < metrics["samples_per_second"] < 64 / 10e-6


def test_bench_reports_coordinate_descent_kernel_for_pursuit(run_cli):
    assert "descend" in run_cli("bench", "--arch=pursuit", *SMALL_BENCH_FLAGS)


@pytest.mark.parametrize("config_path", SHIPPED_CONFIGS, ids=lambda path: path.name)
def test_shipped_config_trains(config_path, run_cli):
    command = "sweep" if config_path.stem == "sweep" else "train"
    target_flags = ["--target", "narrow.npy"] if config_path.stem == "transcoder" else []
    distill_flags = ["--distill", 2**14] if config_path.stem == "recovery-one-pass" else []

    run_cli(command, config_path, "--data", "x.npy", *target_flags, *distill_flags, *SHORT_RUN_FLAGS, "--out", "run")

    assert {sae.load(path).width for path in Path("run").rglob("sae.safetensors")} == {32}


def test_shipped_configs_have_valid_capture_settings():
    capture_settings = [load_user_settings(path, {"text": "my text.txt"}).capture for path in SHIPPED_CONFIGS]

    configs = [CaptureConfig.from_dict(settings) for settings in capture_settings if "model" in settings]

    assert configs
    assert all(config.site for config in configs)
