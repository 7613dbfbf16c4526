"""The jobs of the wide benchmark that run a language model, on the text of the Python manual."""

import pydoc_data.topics
from functools import cache, partial
from pathlib import Path

import torch
from peers import InferenceFunction
from plain_pytorch import PlainSAE
from torch import Tensor
from wide import lm_baselines
from wide.baselines import convert_to_plain_sae
from wide.comparison import PYTORCH_LM, SAELENS, TRANSFORMER_LENS, compare_calls, format_flags
from wide.inputs import Shape, create_scratch_path, export_sae
from wide.lm_baselines import GPT2_WIDTH, ROWS_PER_SEQUENCE, Corpus
from wide.results import JobResult
from wide.training_jobs import BATCH_SIZE, TrainingTask, compare_training, train_plain_model

import sae

GPT2 = "openai-community/gpt2"
DISTILGPT2 = "distilbert/distilgpt2"
BLOCK_INDEX = 1
HELD_OUT_SEQUENCES = 16
STREAM_EPOCHS = 4
STREAM_STEP_FACTORS = (0.5, 1, 2)
"""Every run repeats the capture, so fewer lengths are tried than on stored activations."""
CIRCUIT_ABLATION_COUNT = 6
"""`sae circuits` runs the model once unmodified, once without its induction heads, and for four controls."""
WITHOUT_DOWNSTREAM_LOSS = {"downstream_tokens": 0}
"""The peers' training runs do not measure it, and it has rows of its own."""
FIXTURE_SETTINGS = {"latents": 3072, "l0": 32, "samples": 4096, "eval_rows": 256, "unshrink": False}


def measure_caching(sequence_count: int, dtype: str = "bfloat16", include_command: bool = False) -> JobResult:
    corpus = write_corpus(GPT2, sequence_count)
    settings = _get_capture_settings(corpus) | {"dtype": dtype}
    peer_functions = {
        PYTORCH_LM: lambda: lm_baselines.cache_with_pytorch(corpus, BLOCK_INDEX, dtype, create_scratch_path())
    }
    if dtype != "int8":
        peer_functions[SAELENS] = lambda: lm_baselines.cache_with_saelens(corpus, BLOCK_INDEX, create_scratch_path())
    arguments = ["cache", *format_flags(**settings, out=create_scratch_path())] if include_command else None
    return compare_calls(
        lambda: sae.cache(**settings, out=create_scratch_path(), quiet=True), peer_functions, arguments
    )


def measure_streaming(sequence_count: int, latent_count: int, l0: int, include_command: bool = False) -> JobResult:
    """Measure a TopK run from text to an SAE. The peer captures all rows and trains for `STREAM_EPOCHS` epochs."""
    corpus = write_corpus(DISTILGPT2, sequence_count)
    shape = Shape(GPT2_WIDTH, latent_count, l0, STREAM_EPOCHS * sequence_count * ROWS_PER_SEQUENCE)
    held_out_corpus = write_corpus(DISTILGPT2, HELD_OUT_SEQUENCES, first_sequence=sequence_count + 1)
    held_out_x = lm_baselines.load_and_capture_rows(held_out_corpus, BLOCK_INDEX)
    settings = {"stream": True, "arch": "topk", "latents": latent_count, **WITHOUT_DOWNSTREAM_LOSS}
    task = TrainingTask(
        settings=_get_capture_settings(corpus) | settings,
        peer_step_count=shape.row_count // BATCH_SIZE,
        held_out_x=held_out_x,
        held_out_target=held_out_x,
        step_factors=STREAM_STEP_FACTORS,
    )

    def train_peer() -> InferenceFunction:
        x = lm_baselines.load_and_capture_rows(corpus, BLOCK_INDEX)
        return train_plain_model(partial(PlainSAE, GPT2_WIDTH, latent_count, l0), shape, x)

    return compare_training(task, {PYTORCH_LM: train_peer}, include_command)


def measure_downstream_loss(sequence_count: int, include_command: bool = False) -> JobResult:
    model = train_fixture_sae()
    corpus = write_corpus(DISTILGPT2, sequence_count)
    settings = {"text": corpus.path, "tokens": sequence_count * ROWS_PER_SEQUENCE}
    peer_function = partial(lm_baselines.compute_downstream_losses, corpus, BLOCK_INDEX, convert_to_plain_sae(model))
    arguments = ["eval", export_sae(model, "sae"), *format_flags(**settings)] if include_command else None
    return compare_calls(lambda: sae.downstream(model, **settings, quiet=True), {PYTORCH_LM: peer_function}, arguments)


def measure_kl_fine_tuning(sequence_count: int, include_command: bool = False) -> JobResult:
    """Both sides fine-tune the same SAE on equally many tokens. Their quality is not compared."""
    model = train_fixture_sae()
    corpus = write_corpus(DISTILGPT2, sequence_count)
    settings = {
        "data": _cache_fixture_rows(),
        "init": export_sae(model, "sae"),
        "kl_tokens": sequence_count * ROWS_PER_SEQUENCE,
        **WITHOUT_DOWNSTREAM_LOSS,
    }
    peer_function = partial(lm_baselines.fine_tune_on_kl, corpus, BLOCK_INDEX, convert_to_plain_sae(model))
    arguments = ["train", *format_flags(**settings, out=create_scratch_path())] if include_command else None
    return compare_calls(lambda: sae.train(**settings, quiet=True), {PYTORCH_LM: peer_function}, arguments)


def measure_attribution(token_count: int) -> JobResult:
    """Both sides start from a loaded language model."""
    model = train_fixture_sae()
    plain_sae = convert_to_plain_sae(model)
    lm = lm_baselines.load_language_model(DISTILGPT2)
    tokenizer = lm_baselines.load_tokenizer(DISTILGPT2)
    *prompt_ids, target_id = tokenizer.encode(list_passages()[0])[:token_count]
    text = tokenizer.decode(prompt_ids)
    attached = sae.attach(model, lm, tokenizer)

    def run_peer() -> Tensor:
        token_ids = torch.tensor([tokenizer.bos_token_id, *tokenizer.encode(text)])
        return lm_baselines.compute_attribution(lm, BLOCK_INDEX, plain_sae, token_ids, target_id)

    return compare_calls(lambda: attached.attribute(text, target_id), {PYTORCH_LM: run_peer})


def measure_circuits(sequence_count: int, length: int, include_command: bool = False) -> JobResult:
    peer_arguments = (GPT2, sequence_count, length, CIRCUIT_ABLATION_COUNT)
    peer_functions = {
        TRANSFORMER_LENS: partial(lm_baselines.run_transformer_lens_passes, *peer_arguments),
        PYTORCH_LM: partial(lm_baselines.run_pytorch_circuit_passes, *peer_arguments),
    }
    settings = {"model": GPT2, "sequences": sequence_count, "length": length}
    arguments = ["circuits", *format_flags(**settings)] if include_command else None
    return compare_calls(lambda: sae.circuits(**settings, quiet=True), peer_functions, arguments)


@cache
def list_passages() -> list[str]:
    """Return shuffled passages of `ROWS_PER_SEQUENCE` tokens, each without line breaks or repeated spaces."""
    tokenizer = lm_baselines.load_tokenizer(DISTILGPT2)
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    token_ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    sequences = token_ids.unfold(0, ROWS_PER_SEQUENCE, ROWS_PER_SEQUENCE)
    order = torch.randperm(len(sequences), generator=torch.Generator().manual_seed(0))
    return tokenizer.batch_decode(sequences[order])


def write_corpus(model_name: str, sequence_count: int, first_sequence: int = 0) -> Corpus:
    """Write a text file with one passage more than `sequence_count`, because joined passages can share tokens."""
    path = create_scratch_path().with_suffix(".txt")
    path.write_text("".join(list_passages()[first_sequence:][: sequence_count + 1]), encoding="utf-8")
    return Corpus(model_name, path, sequence_count)


@cache
def train_fixture_sae() -> sae.SAE:
    """Return a briefly trained SAE of DistilGPT2, for the jobs whose time does not depend on its quality."""
    return sae.train(_cache_fixture_rows(), **FIXTURE_SETTINGS, quiet=True).sae


def _cache_fixture_rows() -> Path:
    cache_directory = create_scratch_path()
    sae.cache(**_get_capture_settings(write_corpus(DISTILGPT2, HELD_OUT_SEQUENCES)), out=cache_directory, quiet=True)
    return cache_directory


def _get_capture_settings(corpus: Corpus) -> dict[str, object]:
    token_count = corpus.sequence_count * ROWS_PER_SEQUENCE
    return {"model": corpus.model_name, "site": BLOCK_INDEX, "text": corpus.path, "tokens": token_count}
