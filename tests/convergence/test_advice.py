"""Each remedy of a health check improves a run for which it is given, and no degenerate run is called healthy."""

import math
from dataclasses import asdict
from functools import cache

import pytest
import torch

import sae
from sae.dashboards.diagnostics import check_run
from sae.dashboards.health_verdict import HEALTHY, NEEDS_ATTENTION, get_verdict
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.data.synthetic.planted import generate_sparse_dataset
from sae.models.base import ARCHITECTURES
from sae.runs.results import DataExhaustedError
from sae.training.kl_trainer import KLTrainer
from tests.helpers.resume_checks import shrink_shuffle_buffers
from tests.helpers.splicing import sample_token_ids, save_causal_model, write_token_table

ROWS, _ = generate_sparse_dataset(20_000, width=16, feature_count=32, active_count=2)
STREAM_BATCHES = ROWS.repeat(2, 1).split(1000)
BASE_SETTINGS = {
    "arch": "topk",
    "latents": 32,
    "l0": 2,
    "samples": 4096,
    "batch": 256,
    "eval_rows": 4000,
    "device": "cpu",
    "quiet": True,
}


def scale_entries(index, factor):
    rows = ROWS.clone()
    rows[index] *= factor
    return rows


DATASETS = {
    "plain": ROWS,
    "30 training rows": ROWS[:4030],
    "large dimensions": scale_entries((slice(None), slice(2)), 1000),
    "few outliers": scale_entries(slice(None, None, 128), 100),
    "many outliers": scale_entries(slice(None, None, 12), 100),
    "non-finite": scale_entries(slice(None, None, 2), torch.nan),
    "world": sae.World(features=24, width=32, rows=20_000, min_rate=0.03, max_rate=0.2),
}


@cache
def train_with_sorted_settings(setting_items):
    settings = dict(setting_items)
    return sae.train(DATASETS[settings.pop("data")], **settings)


def train(**settings):
    """Train on one of `DATASETS`. Tests with equal settings share the run."""
    return train_with_sorted_settings(tuple(sorted((BASE_SETTINGS | {"data": "plain"} | settings).items())))


def list_checks(run):
    return list(check_run(asdict(run.config), run.history))


def get_unpassed_messages(run, check_name):
    return " ".join(
        check.message for check in list_checks(run) if check.name == check_name and check.status != "passed"
    )


def get_unexplained_variance(run):
    return 1 - run.metrics["explained_variance"]


ERROR_BY_CHECK_NAME = {
    "Data": get_unexplained_variance,
    "L0": lambda run: abs(run.metrics["l0"] / run.config.l0 - 1),
    "Dead latents": lambda run: run.metrics["dead_fraction"],
    "Dense latents": lambda run: run.metrics["dense_fraction"],
    "Reconstruction": lambda run: 1 - run.metrics["explained_variance_per_dimension"],
    "Centred shrinkage": lambda run: abs(run.metrics["shrinkage_centred"] - 1),
    "Recovery": lambda run: 1 - run.metrics["mcc"],
}
MAX_ERROR_RATIO = 0.9
"""A remedy must remove at least a tenth of the error that its check measures."""

UNDERTRAINED = {"samples": 512}
TOO_SMALL = {"latents": 8}
OVERFITTED = {"data": "30 training rows", "arch": "batchtopk", "latents": 64, "samples": 16_384}
HIGH_LR = {"latents": 128, "lr": 0.3, "samples": 8192}
LARGE_DIMENSIONS = {"data": "large dimensions", "latents": 6, "l0": 1}
WORLD = {"data": "world", "arch": "batchtopk", "latents": 24, "samples": 8192}
CAPACITY_REMEDY = "Raise --l0, --latents or --samples."
RECOVERY_REMEDY = "Set --latents and --l0 near the true values, and raise --samples."
REMEDY_CASES = [
    ("Data", "Use more data.", OVERFITTED, {"data": "plain"}),
    ("L0", "Use more data.", OVERFITTED, {"data": "plain"}),
    ("L0", "Raise --samples.", {"arch": "l1", "samples": 1024}, {"samples": 8192}),
    ("L0", "so lower --l0.", {"arch": "l1", "l0": 24, "samples": 32_768}, {"l0": 8}),
    ("Dead latents", "Lower --latents or --lr.", HIGH_LR, {"latents": 32}),
    ("Dead latents", "Lower --latents or --lr.", HIGH_LR, {"lr": 0.03}),
    (
        "Dead latents",
        "--resample residual.",
        {"latents": 128, "samples": 16_384, "resample": "none"},
        {"resample": "residual"},
    ),
    ("Dense latents", "Lower --l0, or raise --latents.", {"l0": 4}, {"l0": 2}),
    ("Dense latents", "Lower --l0, or raise --latents.", TOO_SMALL, {"latents": 32}),
    ("Reconstruction", CAPACITY_REMEDY, TOO_SMALL, {"l0": 4}),
    ("Reconstruction", CAPACITY_REMEDY, TOO_SMALL, {"latents": 32}),
    ("Reconstruction", CAPACITY_REMEDY, UNDERTRAINED, {"samples": 4096}),
    ("Reconstruction", "Use more data.", OVERFITTED, {"data": "plain"}),
    ("Reconstruction", CAPACITY_REMEDY, LARGE_DIMENSIONS, {"l0": 4}),
    ("Reconstruction", CAPACITY_REMEDY, LARGE_DIMENSIONS, {"latents": 32}),
    (
        "Centred shrinkage",
        "Omit --no-unshrink.",
        {"arch": "l1", "samples": 8192, "unshrink": False},
        {"unshrink": None},
    ),
    ("Centred shrinkage", "Raise --l0 or --samples.", UNDERTRAINED, {"l0": 4}),
    ("Centred shrinkage", "Raise --l0 or --samples.", UNDERTRAINED, {"samples": 4096}),
    ("Centred shrinkage", "Lower --lr, or use more data.", HIGH_LR | {"latents": 256}, {"lr": 0.03}),
    ("Centred shrinkage", "Lower --lr, or use more data.", OVERFITTED, {"data": "plain"}),
    ("Recovery", RECOVERY_REMEDY, WORLD | {"latents": 12}, {"latents": 24}),
    ("Recovery", RECOVERY_REMEDY, WORLD | {"l0": 8}, {"l0": 2}),
    ("Recovery", RECOVERY_REMEDY, WORLD | {"samples": 1024}, {"samples": 8192}),
]


@pytest.mark.parametrize("check_name, remedy, settings, change", REMEDY_CASES, ids=str)
def test_remedy_reduces_error_that_its_check_measures(check_name, remedy, settings, change):
    failed_run = train(**settings)
    assert get_unpassed_messages(failed_run, check_name).endswith(remedy)

    changed_run = train(**settings | change)

    get_error = ERROR_BY_CHECK_NAME[check_name]
    assert get_error(changed_run) < MAX_ERROR_RATIO * get_error(failed_run)


@pytest.mark.parametrize("data, check_name", [("non-finite", "Data"), ("many outliers", "Outliers")])
def test_removing_bad_rows_makes_run_healthy(data, check_name):
    assert "Remove " in get_unpassed_messages(train(data=data), check_name)
    ordinary_rows = DATASETS[data][DATASETS[data].norm(dim=1) < 10]

    assert get_verdict(list_checks(sae.train(ordinary_rows, **BASE_SETTINGS))) == HEALTHY


def test_evaluating_more_rows_shows_that_rare_latents_are_alive():
    run = train(eval_rows=20)
    assert get_unpassed_messages(run, "Dead latents").endswith("Run `sae eval` on more rows.")

    assert sae.evaluate(run.sae, ROWS)["dead_fraction"] < 0.05


def test_setting_samples_to_stream_length_improves_reconstruction(monkeypatch):
    shrink_shuffle_buffers(monkeypatch)
    with pytest.raises(DataExhaustedError) as error:
        sae.train(iter(STREAM_BATCHES), **BASE_SETTINGS | {"samples": 200_000})
    assert get_unpassed_messages(error.value.run, "Training").endswith("Set --samples 36000.")

    run = sae.train(iter(STREAM_BATCHES), **BASE_SETTINGS | {"samples": 36_000})

    assert get_unexplained_variance(run) < MAX_ERROR_RATIO * get_unexplained_variance(error.value.run)


def get_unfinished_run_message(run_directory):
    (check,) = check_run(BASE_SETTINGS, read_metrics_log(run_directory))
    return check.message


def test_resuming_finishes_interrupted_run(tmp_path, interrupt_at_steps):
    interrupt_at_steps(8)
    with pytest.raises(KeyboardInterrupt):
        sae.train(ROWS, out=tmp_path, report=False, **BASE_SETTINGS)
    assert "--resume" in get_unfinished_run_message(tmp_path)

    run = sae.train(ROWS, out=tmp_path, report=False, resume=True, **BASE_SETTINGS)

    assert get_verdict(list_checks(run)) == HEALTHY


def test_lower_learning_rate_prevents_divergence(tmp_path, request):
    request.addfinalizer(lambda: ARCHITECTURES.pop("exponential"))

    # The built-in architectures have unit-norm decoders and bounded updates, so they rarely overflow.
    class ExponentialSAE(sae.SAE, name="exponential"):
        def activate(self, selected):
            return selected.with_values(selected.values.expm1())

        def penalty(self, codes):
            return codes.values

    settings = BASE_SETTINGS | {"arch": "exponential", "report": False}
    with pytest.raises(sae.UserError, match="diverged"):
        sae.train(ROWS, lr=1, out=tmp_path, **settings)
    assert "lower --lr" in get_unfinished_run_message(tmp_path)

    assert get_unpassed_messages(sae.train(ROWS, lr=0.01, **settings), "Training") == ""


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    """The activations of a tiny causal model."""
    directory = tmp_path_factory.mktemp("advice")
    lm = save_causal_model("llama", directory / "lm")
    text_path = write_token_table(sample_token_ids(lm, 100), directory / "text.jsonl")
    sae.cache(directory / "lm", site=0, text=text_path, out=directory / "cache", quiet=True)
    return directory / "cache"


@pytest.fixture(scope="module")
def train_on_model(cache_directory):
    """A function that trains on `cache_directory` and measures the downstream loss. Equal calls share the run."""
    base_settings = BASE_SETTINGS | {"eval_rows": 1500, "downstream_tokens": 1500}
    return cache(lambda **settings: sae.train(cache_directory, **base_settings | settings))


@pytest.mark.parametrize("change", [{"l0": 8}, {"latents": 256}, {"samples": 8192}], ids=str)
def test_capacity_remedy_reduces_downstream_loss(train_on_model, change):
    failed_run = train_on_model(samples=512)
    assert get_unpassed_messages(failed_run, "Downstream loss").endswith(CAPACITY_REMEDY)

    changed_run = train_on_model(**{"samples": 512} | change)

    assert changed_run.metrics["ce_increase"] < MAX_ERROR_RATIO * failed_run.metrics["ce_increase"]


def test_more_downstream_tokens_let_check_be_judged(train_on_model):
    short_run = train_on_model(samples=512, downstream_tokens=20)
    assert "Raise --downstream-tokens" in get_unpassed_messages(short_run, "Downstream loss")

    statuses = {check.name: check.status for check in list_checks(train_on_model(samples=512))}

    assert statuses["Downstream loss"] != "not judged"


def test_float32_makes_loss_finite_when_logits_overflow_float16(tmp_path):
    lm = save_causal_model("llama", tmp_path / "lm")
    text_path = write_token_table(sample_token_ids(lm, 8), tmp_path / "text.jsonl")
    lm.lm_head.weight *= 50_000
    lm.save_pretrained(tmp_path / "lm")
    settings = BASE_SETTINGS | {"model": tmp_path / "lm", "site": 0, "text": text_path, "report": False}
    settings |= {"samples": 512, "eval_rows": 100}
    float16_run = sae.train(model_dtype="float16", out=tmp_path / "float16", **settings)
    assert get_unpassed_messages(float16_run, "Downstream loss").endswith("Pass --model-dtype float32.")

    run = sae.train(model_dtype="float32", out=tmp_path / "float32", **settings)

    assert math.isfinite(run.metrics["ce_increase"])


def test_retrying_failed_kl_fine_tuning_lowers_kl_divergence(train_on_model, tmp_path, monkeypatch):
    def raise_out_of_memory(_self):
        raise torch.OutOfMemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(KLTrainer, "step", raise_out_of_memory)
        failed_run = train_on_model(kl_tokens=1024, out=tmp_path, report=False)
    assert "--init, with --kl-tokens" in get_unpassed_messages(failed_run, "KL fine-tuning")

    run = sae.train(init=tmp_path, kl_tokens=1024, downstream_tokens=1500, quiet=True)

    assert run.metrics["kl_sae"] < failed_run.metrics["kl_sae"]


@pytest.mark.parametrize("data", ["plain", "few outliers"])
def test_good_run_is_healthy(data):
    assert get_verdict(list_checks(train(data=data))) == HEALTHY


def test_run_whose_latents_are_all_dense_needs_attention():
    run = train(**TOO_SMALL)

    assert run.metrics["dense_fraction"] == 1
    assert get_unpassed_messages(run, "Dense latents")
    assert get_verdict(list_checks(run)) == NEEDS_ATTENTION


def test_run_with_2330_passes_over_900_rows_needs_attention():
    settings = {"samples": 2**21, "batch": 2**16, "eval_rows": 100, "lr": 0.1, "resample": "none"}

    run = sae.train(ROWS[:1000], **BASE_SETTINGS | settings)

    assert "2,330.2 passes over 900 rows" in get_unpassed_messages(run, "Data")
    assert get_verdict(list_checks(run)) == NEEDS_ATTENTION


def test_run_that_misses_a_third_of_true_features_needs_attention():
    run = train(**WORLD | {"latents": 16, "l0": 1.5, "samples": 32_768})

    assert 14 <= run.metrics["verdicts"]["found"] <= 16
    assert get_unpassed_messages(run, "Recovery")
    assert get_verdict(list_checks(run)) == NEEDS_ATTENTION
