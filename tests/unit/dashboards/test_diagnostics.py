import pytest

from sae.dashboards.diagnostics import check_quality, check_run

CONFIG = {"l0": 3, "latents": 128, "samples": 200_000}


def make_history(trained_run, metric_overrides):
    train_record = trained_run.history[-2] | {"event": "train", "explained_variance": 0.95}
    eval_record = trained_run.history[-1] | {"dense_fraction": 0} | metric_overrides
    return [train_record, eval_record]


def list_unpassed_checks(history, config=CONFIG):
    return [check for check in check_run(config, history) if check.status != "passed"]


def test_check_run_passes_every_check_of_good_run(trained_run):
    checks = check_run(CONFIG, make_history(trained_run, {}))

    names = ["Data", "L0", "Dead latents", "Dense latents", "Reconstruction", "Centred shrinkage"]
    assert [(check.name, check.status) for check in checks] == [(name, "passed") for name in names]


def test_check_quality_does_not_call_sae_without_log_overfitted(trained_run):
    checks = check_quality(CONFIG, trained_run.metrics | {"explained_variance": -2.8}, train_record={})

    assert "explains only -280%" in next(check.message for check in checks if check.name == "Reconstruction")


def test_check_run_does_not_call_cost_of_kl_fine_tuning_overfitting(trained_run):
    metrics = {"explained_variance": 0.8, "before_kl": {"explained_variance": 0.93}}

    assert list_unpassed_checks(make_history(trained_run, metrics)) == []


def test_check_run_passes_run_with_one_sink_per_sequence(trained_run):
    assert list_unpassed_checks(make_history(trained_run, {"outlier_samples": 200_000 // 128})) == []


@pytest.mark.parametrize(
    "metric_overrides, expected_text",
    [
        ({"dead_fraction": 0.3, "rows": 50}, "50 rows are too few"),
        ({"explained_variance": None}, "no variance"),
        ({"shrinkage_centred": None}, "do not vary"),
    ],
)
def test_check_run_gives_reason_when_check_is_not_judged(trained_run, metric_overrides, expected_text):
    (check,) = list_unpassed_checks(make_history(trained_run, metric_overrides))

    assert check.status == "not judged"
    assert expected_text in check.message


def test_check_run_fails_small_dictionary_whose_latents_are_all_dense(trained_run):
    (check,) = list_unpassed_checks(make_history(trained_run, {"dense_fraction": 1}), CONFIG | {"latents": 8})

    assert (check.name, check.status) == ("Dense latents", "failed")


@pytest.mark.parametrize("coefficient, expected_remedy", [(0, "Raise --samples"), (1e-3, "lower --l0")])
def test_check_run_advises_lower_l0_only_when_controller_is_saturated(trained_run, coefficient, expected_remedy):
    history = make_history(trained_run, {"l0": 2})
    history[0]["coefficient"] = coefficient

    (check,) = list_unpassed_checks(history)

    assert expected_remedy in check.message


@pytest.mark.parametrize(
    "metric_overrides, expected_text",
    [
        ({"dead_fraction": 0.3}, "Lower --latents"),
        ({"dense_fraction": 0.3}, "Lower --l0"),
        ({"explained_variance": 0.4}, "overfits"),
        ({"outlier_samples": 20_000}, "(10.00%)"),
        ({"explained_variance": 0.75}, "Use more data"),
        ({"shrinkage_centred": 0.7}, "0.70 times the correct norm"),
        ({"l0": 4.5}, "not 3"),
        ({"samples": 100}, "Set --samples 100"),
        ({"non_finite_rows": 3}, "NaN"),
        ({"training_rows": 100}, "2,000.0 passes over 100 rows"),
        ({"mcc": 0.9, "mcc_chance": 0.3, "verdicts": {"found": 20, "missed": 10}}, "67% of the true features"),
    ],
)
def test_check_run_fails_metric_outside_limit(trained_run, metric_overrides, expected_text):
    (check,) = list_unpassed_checks(make_history(trained_run, metric_overrides))

    assert check.status == "failed"
    assert expected_text in check.message


@pytest.mark.parametrize(
    "metric_overrides, expected_status, expected_text",
    [
        ({}, "passed", "0.100 ± 0.020"),
        ({"ce_increase": 0.5}, "failed", "The limit is 0.40"),
        ({"kl_recovered_mean": 0.3}, "failed", "only 30%"),
        ({"ce_increase": 0.43}, "not judged", "too near the limit"),
        ({"ce_increase_stderr": None}, "not judged", "one sequence"),
        ({"ce_increase": float("nan")}, "not judged", "not finite"),
    ],
)
def test_check_run_judges_downstream_loss(trained_run, metric_overrides, expected_status, expected_text):
    metrics = {"ce_clean": 4.0, "ce_increase": 0.1, "ce_increase_stderr": 0.02, "kl_recovered_mean": 0.9}

    *_, check = check_run(CONFIG, make_history(trained_run, metrics | metric_overrides))

    assert (check.name, check.status) == ("Downstream loss", expected_status)
    assert expected_text in check.message
