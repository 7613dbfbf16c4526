"""The baselines of the wide benchmark that run a language model of the GPT-2 family."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from plain_pytorch import PlainSAE
from torch import Tensor, nn

GPT2_WIDTH = 768
VOCABULARY_SIZE = 50_257
CONTEXT_LENGTH = 128
ROWS_PER_SEQUENCE = CONTEXT_LENGTH - 1
CAPTURE_BATCH_SEQUENCES = 8
LOGITS_BATCH_SEQUENCES = 4
INT8_MAX = 127
KL_LEARNING_RATE = 1e-4


class Corpus(NamedTuple):
    """A text file, the model that reads it, and the number of its sequences to use."""

    model_name: str
    path: Path
    sequence_count: int

    def tokenize(self) -> Tensor:
        """Return token ids, [sequence_count, CONTEXT_LENGTH]. Each sequence starts with BOS."""
        tokenizer = load_tokenizer(self.model_name)
        token_ids = tokenizer(self.path.read_text(encoding="utf-8"), verbose=False)["input_ids"]
        sequences = torch.tensor(token_ids[: self.sequence_count * ROWS_PER_SEQUENCE]).view(self.sequence_count, -1)
        return nn.functional.pad(sequences, (1, 0), value=tokenizer.bos_token_id)


class _StopForwardError(Exception):
    """Ends a forward pass at the captured block."""


def load_tokenizer(model_name: str) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(model_name)


def load_language_model(model_name: str, **config_overrides: object) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(model_name, **config_overrides).requires_grad_(False)


@torch.no_grad()
def capture_rows(lm: Any, block_index: int, sequences: Tensor) -> Tensor:
    """Return the output of a block without position 0, [rows, width], for `sequences`, [sequences, positions]."""
    outputs = []

    def record_output(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs.append(output[:, 1:].flatten(0, 1))
        raise _StopForwardError

    with lm.transformer.h[block_index].register_forward_hook(record_output):
        for batch in sequences.split(CAPTURE_BATCH_SEQUENCES):
            with suppress(_StopForwardError):
                lm(batch, use_cache=False)
    return torch.cat(outputs)


def load_and_capture_rows(corpus: Corpus, block_index: int) -> Tensor:
    """Like `capture_rows`, and load only the blocks that it needs."""
    return capture_rows(load_language_model(corpus.model_name, n_layer=block_index + 1), block_index, corpus.tokenize())


def cache_with_pytorch(corpus: Corpus, block_index: int, dtype: str, output_path: Path) -> None:
    rows = load_and_capture_rows(corpus, block_index)
    if dtype == "int8":
        scales = rows.abs().amax(1, keepdim=True) / INT8_MAX
        tensors = {"rows": (rows / scales).round().to(torch.int8), "scales": scales}
    else:
        tensors = {"rows": rows.bfloat16()}
    safetensors.torch.save_file(tensors, output_path)


def cache_with_saelens(corpus: Corpus, block_index: int, output_directory: Path) -> None:
    import datasets
    from sae_lens import CacheActivationsRunner, CacheActivationsRunnerConfig

    sequences = corpus.tokenize()
    token_count = sequences.numel()
    config = CacheActivationsRunnerConfig(
        dataset_path="ids",
        model_name=corpus.model_name.partition("/")[2],
        model_batch_size=CAPTURE_BATCH_SEQUENCES,
        hook_name=f"blocks.{block_index}.hook_resid_post",
        d_in=GPT2_WIDTH,
        training_tokens=token_count,
        context_size=CONTEXT_LENGTH,
        # SAELens always fills complete buffers, so one buffer must hold exactly `token_count` rows of float32.
        buffer_size_gb=(token_count + 1) * GPT2_WIDTH * 4 / 1e9,
        device="cpu",
        new_cached_activations_path=str(output_directory),
    )
    CacheActivationsRunner(config, datasets.Dataset.from_dict({"input_ids": sequences.tolist()})).run()


def compute_log_probs(lm: Any, sequences: Tensor, block_index: int = 0, replace_rows: Any = None) -> Tensor:
    """Return next-token log-probabilities from position 1 on, [sequences, positions - 2, vocabulary].

    If given, `replace_rows` maps the output of a block after position 0, [rows, width], to its replacement.
    """

    def splice_output(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor | None:
        if replace_rows is None:
            return None
        rows = output[:, 1:]
        return torch.cat([output[:, :1], replace_rows(rows.flatten(0, 1)).view(rows.shape)], 1)

    with lm.transformer.h[block_index].register_forward_hook(splice_output):
        hidden_states = lm.transformer(sequences, use_cache=False).last_hidden_state
    return lm.lm_head(hidden_states[:, 1:-1]).log_softmax(2)


@torch.no_grad()
def compute_downstream_losses(corpus: Corpus, block_index: int, plain_sae: PlainSAE) -> list[Tensor]:
    """Return the cross-entropy and KL sums of each batch, with the SAE, zeros and the mean spliced in."""
    lm = load_language_model(corpus.model_name)
    sequences = corpus.tokenize()
    mean = capture_rows(lm, block_index, sequences).mean(0)
    losses = []
    for batch in sequences.split(LOGITS_BATCH_SEQUENCES):
        labels = batch[:, 2:, None]
        clean_log_probs = compute_log_probs(lm, batch)
        clean_probs = clean_log_probs.exp()
        losses.append(-clean_log_probs.gather(2, labels).sum())
        for replace_rows in (plain_sae, torch.zeros_like, lambda rows: mean.expand_as(rows).contiguous()):
            log_probs = compute_log_probs(lm, batch, block_index, replace_rows)
            losses.append(-log_probs.gather(2, labels).sum())
            losses.append((clean_probs * (clean_log_probs - log_probs)).sum())
    return losses


def fine_tune_on_kl(corpus: Corpus, block_index: int, plain_sae: PlainSAE) -> None:
    """Take one step on each sequence. The loss is the KL divergence of the spliced model plus the squared error."""
    lm = load_language_model(corpus.model_name)
    optimizer = torch.optim.Adam(plain_sae.parameters(), KL_LEARNING_RATE, fused=True)
    squared_errors = []

    def reconstruct_rows(rows: Tensor) -> Tensor:
        x_hat = plain_sae(rows)
        squared_errors.append((x_hat - rows).square().mean())
        return x_hat

    for sequence in corpus.tokenize().split(1):
        clean_log_probs = compute_log_probs(lm, sequence)
        log_probs = compute_log_probs(lm, sequence, block_index, reconstruct_rows)
        kl = nn.functional.kl_div(log_probs[0], clean_log_probs[0], reduction="batchmean", log_target=True)
        (kl + squared_errors.pop()).backward()
        optimizer.step()
        optimizer.zero_grad()


def compute_attribution(lm: Any, block_index: int, plain_sae: PlainSAE, token_ids: Tensor, target_id: int) -> Tensor:
    """Return `z * d(logit) / dz`, [positions, latents], for the logit of `target_id` after `token_ids`, [positions]."""
    outputs = []

    def track_output(_module: nn.Module, _inputs: object, output: Tensor) -> None:
        outputs.append(output.requires_grad_())

    with lm.transformer.h[block_index].register_forward_hook(track_output):
        logits = lm(token_ids[None], use_cache=False, logits_to_keep=1).logits
    (gradient,) = torch.autograd.grad(logits[0, -1, target_id], outputs)
    with torch.no_grad():
        return plain_sae.encode(outputs[0][0]) * (gradient[0] @ plain_sae.w_dec.T)


@torch.no_grad()
def run_pytorch_circuit_passes(model_name: str, sequence_count: int, length: int, ablation_count: int) -> None:
    """Run the forward passes of `sae circuits`: one that returns attention patterns, and others that ablate a head."""
    lm = load_language_model(model_name, attn_implementation="eager")
    head_columns = torch.arange(GPT2_WIDTH // lm.config.n_head)
    tokens = torch.randint(VOCABULARY_SIZE, (sequence_count, 2 * length + 1))
    lm.transformer(tokens, output_attentions=True, use_cache=False)
    projection = lm.transformer.h[5].attn.c_proj
    with projection.register_forward_pre_hook(lambda _, inputs: inputs[0].index_fill(2, head_columns, 0)):
        for _ in range(ablation_count):
            lm(tokens, use_cache=False, logits_to_keep=length).logits.argmax(2)


@torch.no_grad()
def run_transformer_lens_passes(model_name: str, sequence_count: int, length: int, ablation_count: int) -> None:
    """Like `run_pytorch_circuit_passes`."""
    from sae_lens.load_model import load_model

    def ablate_head(z: Tensor, hook: object) -> Tensor:
        return z.index_fill_(2, torch.tensor([1]), 0)

    model = load_model("TransformerBridge", model_name.partition("/")[2], device="cpu")
    tokens = torch.randint(VOCABULARY_SIZE, (sequence_count, 2 * length + 1))
    model.run_with_cache(tokens, names_filter=lambda hook_name: hook_name.endswith("hook_pattern"))
    for _ in range(ablation_count):
        logits = model.run_with_hooks(tokens, fwd_hooks=[("blocks.5.attn.hook_z", ablate_head)])
        logits.argmax(2)
