"""`sae eval`, which runs any of `sae.evaluate`, `sae.downstream` and `sae.probe`, depending on its flags."""

from typing import Any

import sae
from sae.config.fields import format_flag
from sae.errors import UserError

DATA_OPTIONS = ("target", "rows", "truth", "firing", "details", "allow_mismatch")
TEXT_INPUTS = ("text", "dataset")
LANGUAGE_MODEL_INPUTS = (*TEXT_INPUTS, "probe")

DEPENDENT_OPTIONS: dict[tuple[str, ...], tuple[str, ...]] = {
    ("data",): DATA_OPTIONS,
    TEXT_INPUTS: ("tokens",),
    ("dataset",): ("subset", "split"),
    ("probe",): ("label_column",),
    ("data", *LANGUAGE_MODEL_INPUTS): ("column",),
    LANGUAGE_MODEL_INPUTS: ("model", "site"),
}
"""The options on the right are valid only with at least one of the inputs on the left."""


def run_eval_command(options: dict[str, Any]) -> dict[str, Any]:
    """Run each evaluation whose input is in the parsed `options`, and return the merged metrics."""
    explicit_options = {name: value for name, value in options.items() if value is not None and value is not False}
    _check_options(explicit_options)
    model = sae.load(options["sae"], options["device"], centred=options["centred"])

    data_metrics = {}
    if "data" in explicit_options:
        # With an input for the language model, --column refers to that.
        column = None if _select_options(explicit_options, *LANGUAGE_MODEL_INPUTS) else options["column"]
        data_metrics = sae.evaluate(model, column=column, **_select_options(explicit_options, "data", *DATA_OPTIONS))
    language_model_metrics = {}
    if _select_options(explicit_options, *LANGUAGE_MODEL_INPUTS):
        language_model_metrics = _evaluate_with_language_model(model, explicit_options)
    return language_model_metrics | data_metrics


def _evaluate_with_language_model(model: "sae.SAE | sae.SAESet", options: dict[str, Any]) -> dict[str, Any]:
    hooked_model = sae.attach(model, options.get("model"), site=options.get("site"))
    metrics = {}
    if _select_options(options, *TEXT_INPUTS):
        downstream_options = _select_options(options, *TEXT_INPUTS, "subset", "split", "tokens", "column", "quiet")
        if "probe" in options and "dataset" not in options:
            # With --text and --probe, --column refers to the probe's table only.
            downstream_options.pop("column", None)
        metrics.update(sae.downstream(hooked_model, **downstream_options))
    if "probe" in options:
        probe_options = _select_options(options, "column", "label_column", "quiet")
        metrics.update(sae.probe(hooked_model, options["probe"], **probe_options))
    return metrics


def _check_options(options: dict[str, Any]) -> None:
    if not _select_options(options, "data", *LANGUAGE_MODEL_INPUTS):
        raise UserError("There is nothing to evaluate on.", "Pass --data, --text or --probe.")
    for input_names, dependent_names in DEPENDENT_OPTIONS.items():
        dependent_options = _select_options(options, *dependent_names)
        if dependent_options and not _select_options(options, *input_names):
            flag = format_flag(min(dependent_options))
            input_flags = " or ".join(format_flag(name) for name in input_names)
            raise UserError(f"{flag} applies only with {input_flags}.", f"Pass {input_flags}, or omit {flag}.")


def _select_options(options: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: options[name] for name in names if name in options}
