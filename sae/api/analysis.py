"""`sae.examples`, `sae.attach`, `sae.downstream` and `sae.probe`."""

from collections.abc import Sequence
from typing import Any

from sae.analysis.attachment import attach_sae
from sae.analysis.downstream_loss import DEFAULT_TOKEN_COUNT, compute_downstream_metrics
from sae.analysis.example_index import DEFAULT_MAX_ROWS, ExampleIndex, build_example_index, load_tokenizer_json
from sae.analysis.held_out_text import EvaluationText
from sae.analysis.hooked_model import HookedModel
from sae.analysis.text_probing import load_labelled_texts, probe_texts
from sae.config.fields import StrPath
from sae.config.schemas import CaptureConfig
from sae.data.origin_check import check_data_origin
from sae.data.readers import Data, open_dataset
from sae.errors import UserError
from sae.formats.loader import resolve_sae, resolve_sae_or_set
from sae.models import SAE, SAESet
from sae.utils.command_context import command_context
from sae.utils.console import ConsoleOutput


@command_context("lower rows")
def examples(
    model: SAE | StrPath, data: Data, *, rows: int = DEFAULT_MAX_ROWS, allow_mismatch: bool = False, quiet: bool = False
) -> ExampleIndex:
    """Collect the max-activating and random examples of every latent, in one pass.

    Args:
        model: An SAE, or anything that `sae.load` accepts.
        data: The activations. Examples include their text if this is a cache with token ids.
        rows: The maximum number of rows to read.
        allow_mismatch: Accept a cache of another model or site than the SAE was trained on.
        quiet: Hide the progress bar.

    Returns:
        An index: `result[latent]` has the lists `top` and `others`.
    """
    if rows < 1:
        raise UserError(f"Cannot collect examples from {rows} rows.", "Set `rows` to at least 1.")
    model = resolve_sae(model)
    dataset = open_dataset(data)
    check_data_origin(model.origin_record, dataset.origin_record, dataset.name, allow_mismatch)
    console = ConsoleOutput(quiet)
    tokenizer_json = load_tokenizer_json(dataset, console)
    return build_example_index(model, dataset, int(rows), tokenizer_json, console)


def attach(
    model: SAE | SAESet | StrPath, lm: Any = None, tokenizer: Any = None, *, site: int | str | None = None
) -> HookedModel:
    """Attach an SAE to a language model, for steering, ablation, attribution and inspection of texts.

    Args:
        model: An SAE, a set, a cross-layer transcoder, or anything that `sae.load` accepts.
        lm: A loaded Hugging Face model, or its name. The default is the model that the SAE was trained on.
        tokenizer: The default is the language model's.
        site: The site that the SAE reads, if its file does not record one.
    """
    return attach_sae(resolve_sae_or_set(model), lm, tokenizer, site)


@command_context()
def downstream(
    model: SAE | SAESet | HookedModel | StrPath,
    text: StrPath | Sequence[StrPath] | None = None,
    *,
    dataset: str | None = None,
    subset: str | None = None,
    split: str | None = None,
    column: str | None = None,
    tokens: int | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Measure cross-entropy and KL divergence with the SAE spliced in, and with zero and mean ablation.

    Args:
        model: An SAE, anything that `sae.load` accepts, or the result of `sae.attach`. A set or a cross-layer
            transcoder is spliced in at all its layers at once.
        text, dataset, subset, split, column: The text source, as in `sae.cache`. Without `split`, a dataset gives
            text that the SAE was not trained on.
        tokens: The maximum number of tokens to evaluate. The default is 8,192.
        quiet: Hide the progress bar.

    Returns:
        The reconstruction metrics and the loss metrics, by name.
    """
    # Only the text settings are read. The model and the site come from the SAE.
    config = CaptureConfig.from_dict(
        {
            "model": "",
            "site": "",
            "text": text,
            "dataset": dataset,
            "subset": subset,
            "split": split,
            "column": column,
            "tokens": DEFAULT_TOKEN_COUNT if tokens is None else tokens,
        }
    )
    console = ConsoleOutput(quiet)
    if not isinstance(model, HookedModel):
        model = resolve_sae_or_set(model)
    origin = (model.sae if isinstance(model, HookedModel) else model).origin_record
    evaluation_text = EvaluationText(config, origin.inputs[0], console)
    hooked_model = _resolve_hooked_model(model)
    documents = evaluation_text.read_documents(hooked_model.chunker)
    return compute_downstream_metrics(hooked_model, documents, config.tokens, console)


@command_context()
def probe(
    model: SAE | SAESet | HookedModel | StrPath,
    texts: StrPath | Sequence[str],
    labels: Sequence[Any] | None = None,
    *,
    column: str | None = None,
    label_column: str | None = None,
    quiet: bool = False,
) -> dict[str, Any]:
    """Fit sparse probes that classify texts from the SAE's latents, and from the model's neurons as a baseline.

    Args:
        model: An SAE, anything that `sae.load` accepts, or the result of `sae.attach`.
        texts: A list of texts, or a JSONL, CSV or Parquet file with a text column and a label column.
        labels: The class of each text. Omit it if `texts` is a file.
        column: The file's text column. The default is "text".
        label_column: The file's label column. The default is "label".
        quiet: Hide the progress bar.

    Returns:
        The probe metrics, by name.
    """
    texts, class_names = load_labelled_texts(texts, labels, column or "text", label_column or "label")
    hooked_model = _resolve_hooked_model(model)
    return probe_texts(hooked_model, texts, class_names, ConsoleOutput(quiet))


def _resolve_hooked_model(model: SAE | SAESet | HookedModel | StrPath) -> HookedModel:
    return model if isinstance(model, HookedModel) else attach(model)
