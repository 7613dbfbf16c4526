"""The HTML report of one run: collects examples and promoted tokens, and writes the page."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

from sae.analysis.attachment import attach_sae
from sae.analysis.example_index import (
    DEFAULT_MAX_ROWS,
    build_example_index,
    load_tokenizer_json,
    read_cached_tokenizer_json,
)
from sae.analysis.hooked_model import HookedModel
from sae.dashboards.html_page import write_page
from sae.dashboards.latent_browser import MAX_BROWSER_LATENTS, PROMOTED_TOKEN_COUNT, build_browser_data
from sae.data.dataset import Activations
from sae.data.streaming_buffer import STREAM_EVAL_DATASET_NAME
from sae.errors import UserError
from sae.evaluation.decomposition import MATCH_COSINE
from sae.evaluation.verdicts import MIN_DETECTION_SCORE
from sae.lm.loading import is_causal_lm
from sae.models import SAE
from sae.utils.console import ConsoleOutput
from sae.utils.json_io import JsonDict

COMPARISON_FILENAME = "comparison.html"


def write_run_report(
    run_description: JsonDict,
    path: Path,
    model: SAE | None,
    dataset: Activations | None,
    *,
    max_rows: int,
    console: ConsoleOutput,
    allow_model_loading: bool,
    attach: Callable[[SAE], HookedModel] = attach_sae,
) -> None:
    """Write the report of one run to `path`. It has a latent browser if both `model` and `dataset` are passed.

    Args:
        run_description: `name`, `summary`, `config`, `metrics` and `history`, and optionally `verdict`, `checks`,
            `shrinkage` and `features`.
        max_rows: The maximum number of rows of `dataset` to read for examples.
        allow_model_loading: Whether the language model and its tokenizer may be loaded, which can download them.
        attach: Attaches `model` to its language model, which the caller may have loaded already.
    """
    features = run_description.get("features")
    if features:
        run_description = run_description | {"features": [_add_miss_reason(feature) for feature in features]}
    if model is None or not dataset:
        notes = [] if model is None else ["For examples of each latent, pass activations to `sae report` with --data."]
        write_page(path, {"runs": [run_description], "browser": None, "notes": notes})
        return

    tokenizer_json = (
        load_tokenizer_json(dataset, console) if allow_model_loading else read_cached_tokenizer_json(dataset)
    )
    example_index = build_example_index(model, dataset, max_rows, tokenizer_json, console)
    row_kind = "held-out rows, numbered from 0" if dataset.name == STREAM_EVAL_DATASET_NAME else "rows"
    notes = [f"Examples are from {len(example_index.row_indices):,} of {len(dataset):,} {row_kind}."]

    promoted_token_ids = None
    if dataset.tokens and allow_model_loading:
        promoted_token_ids = _compute_promoted_tokens(model, attach)
        if promoted_token_ids is None:
            notes.append("Promoted tokens require a causal model that can be loaded, and one residual stream site.")
    elif dataset.tokens:
        notes.append(f"`sae report` reads up to {DEFAULT_MAX_ROWS:,}, and loads the model to add promoted tokens.")
    if model.latents > MAX_BROWSER_LATENTS:
        notes.append(f"These are the first {MAX_BROWSER_LATENTS:,} latents. `sae.examples` returns all of them.")

    browser_settings, arrays = build_browser_data(model, example_index, promoted_token_ids)
    write_page(path, {"runs": [run_description], "browser": browser_settings, "notes": [" ".join(notes)]}, arrays)


def _add_miss_reason(feature: JsonDict) -> JsonDict:
    """Return the record of a ground-truth feature, with a `miss_reason` if its verdict is "missed"."""
    if feature["verdict"] != "missed":
        return feature
    # Runs before release 0.7 stored only the cosine of the one-to-one match.
    cosine: float = feature.get("nearest_cosine") or feature["cosine"]
    if feature["latents"]:
        reason = f"its latent fires on under {MIN_DETECTION_SCORE:.0%} of its rows"
    elif cosine >= MATCH_COSINE:
        reason = "the nearest latent fires mostly on other rows, or never"
    else:
        reason = "no latent matches its direction"
    return feature | {"miss_reason": reason}


def _compute_promoted_tokens(model: SAE, attach: Callable[[SAE], HookedModel]) -> Tensor | None:
    """Return the ids of the tokens that each latent promotes, or None if the language model cannot provide them."""
    if len(model.layout.outputs) > 1:
        return None
    try:
        input_origin = model.origin_record.inputs[0]
        if not input_origin.model or not is_causal_lm(input_origin.model, input_origin.revision):
            return None
        return attach(model).compute_promoted_tokens(slice(MAX_BROWSER_LATENTS), PROMOTED_TOKEN_COUNT)
    except (UserError, torch.OutOfMemoryError):
        return None
