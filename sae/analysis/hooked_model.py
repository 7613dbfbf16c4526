"""An SAE or a set attached to its language model: active latents, steering, ablation, attribution and generation."""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import signature
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sae.analysis.attribution import Attribution, resolve_token_id
from sae.analysis.display import ActiveLatents, Example
from sae.analysis.hook_slice import HookSlice
from sae.analysis.intervention import Intervention
from sae.analysis.latent_index import Latent, LatentIndexer
from sae.analysis.layers import Layer, split_layers
from sae.codes import Codes
from sae.errors import UserError
from sae.kernels.similarity import find_topk_similar
from sae.lm.hook_points import HookPoint, get_transformer_lens_name
from sae.lm.hooks import eval_mode, register_hook, run_until_hook_points
from sae.lm.sequences import SequenceChunker, TokenSequence, get_max_context_length, resolve_context_length
from sae.lm.token_decoder import EMPTY_STRING_ID, TokenDecoder, get_tokenizer_json
from sae.models import SAE, SAESet
from sae.origin import Origin, SiteOrigin

RESIDUAL_STREAM_HOOKS = (
    "hook_resid_pre",
    "hook_resid_mid",
    "hook_resid_post",
    "hook_attn_out",
    "hook_mlp_out",
    "hook_mlp_in",
    "hook_embed",
)
"""The sites whose vectors are in the basis of the residual stream."""

OutputFunction = Callable[[Tensor], Tensor]
"""Maps a layer's input, [tokens, d_in], to a tensor that broadcasts to its output, [tokens, d_out]."""


def get_base_model(lm: Any) -> Any:
    """Return the module that site paths are relative to: the model without its head, or its encoder."""
    return lm.get_encoder() if lm.config.is_encoder_decoder else lm.base_model


def _resolve_prepend_bos(origin: SiteOrigin, tokenizer: Any) -> bool | None:
    if origin.prepend_bos is None and origin.tokenizer_prefix and tokenizer is not None:
        return tokenizer.bos_token_id in tokenizer.encode("a")
    return origin.prepend_bos


class HookedModel:
    """An SAE, a set or a cross-layer transcoder, and its language model, as returned by `sae.attach`.

    Texts are tokenized as in training, and interventions change only the kind of position that training kept. By
    default that excludes padding, special tokens and the first token of each sequence.

    With several layers, a latent is `(layer, index)`, or its column in the output of `sae.encode`.

    Args:
        lm: A Hugging Face model, with or without a head.
        tokenizer: None if the model has none. Only token ids can then be evaluated.
        origin: The sites that `sae` reads and writes.
    """

    def __init__(self, sae: SAE | SAESet, lm: Any, tokenizer: Any, origin: Origin) -> None:
        input_origin = origin.inputs[0]
        self.sae = sae
        self.lm = lm
        self.tokenizer = tokenizer
        self.name = input_origin.model or "The model"
        self.is_causal = lm.can_generate() and not lm.config.is_encoder_decoder

        self.base_model = get_base_model(lm)
        # OPT's head calls `base_model.decoder` directly, so a hook on the base model would never run.
        self.transformer = getattr(self.base_model, "decoder", self.base_model)
        self._input_slices = self._resolve_slices(origin.inputs, sae.layout.inputs)
        self._output_slices = self._resolve_slices(origin.outputs, sae.layout.outputs)
        self._output_hook_names = [
            get_transformer_lens_name(self.base_model, str(site.site)) for site in origin.outputs
        ]
        self._layers = split_layers(sae)
        self._indexer = LatentIndexer({layer.label: layer.latents for layer in self._layers})

        self._token_decoder = TokenDecoder(get_tokenizer_json(tokenizer))
        # sparsify records the context length that was requested, but trains with the model's limit if that is lower.
        context_length = min(resolve_context_length(input_origin.context), get_max_context_length(lm, tokenizer))
        self.chunker = SequenceChunker(
            tokenizer,
            context_length,
            bool(input_origin.keep_special),
            prepend_bos=_resolve_prepend_bos(input_origin, tokenizer),
            roles=input_origin.roles,
            position_filter=None if input_origin.position_slice is None else input_origin.compute_position_mask,
            model_config=lm.config.get_text_config(),
        )

    @property
    def hook_points(self) -> list[HookPoint]:
        """The hook points of `base_model` that the SAE reads or writes."""
        return [hook_slice.hook_point for hook_slice in (*self._input_slices, *self._output_slices)]

    @torch.no_grad()
    def capture_batch(self, token_ids: Tensor) -> Tensor:
        """Return the activations, [sequences, positions, width], for unpadded `token_ids`, [sequences, positions].

        The columns are those of `sae.layout`: all inputs, followed by any targets.
        """
        hook_slices = list(self._input_slices)
        if self.sae.layout.is_transcoder:
            hook_slices.extend(self._output_slices)
        hook_points = [hook_slice.hook_point for hook_slice in hook_slices]
        values = run_until_hook_points(self.base_model, hook_points, input_ids=token_ids.to(self.lm.device))
        site_rows = [
            hook_slice.extract_rows(value, token_ids.numel())
            for hook_slice, value in zip(hook_slices, values, strict=True)
        ]
        return torch.cat(site_rows, dim=1).unflatten(0, token_ids.shape)

    def capture_sequence(self, sequence: TokenSequence) -> Tensor:
        """Return the activations of `capture_batch` at the kept positions, [rows, width]."""
        return self.capture_batch(torch.tensor([sequence.token_ids]))[0, sequence.kept_positions]

    def capture_text(self, text: str) -> tuple[Tensor, list[int]]:
        """Return the SAE's input on a text of any length, [rows, width], and the token id of each row."""
        sequences = list(self.chunker.iterate_sequences([text]))
        if not sequences:
            raise UserError(f"The text {text!r} has no tokens that the SAE reads.", "Pass a longer text.")
        activations = torch.cat([self.capture_sequence(sequence) for sequence in sequences])
        x, _ = self.sae.layout.split(activations)
        token_ids = [token_id for sequence in sequences for token_id in sequence.kept_token_ids]
        return x, token_ids

    @torch.no_grad()
    def active(self, text: str, count: int = 20) -> ActiveLatents:
        """Return the `count` latents with the largest activations on `text`, in descending order."""
        x, token_ids = self.capture_text(text)
        codes = self.sae.encode_sparse(x)
        latent_indices = codes.indices.cpu()
        values = codes.values.float().cpu()

        # A token that only continues a character is merged into the token that starts the character.
        string_ids = torch.from_numpy(self._token_decoder.decode_in_context(np.array(token_ids)))
        is_displayed = string_ids != EMPTY_STRING_ID
        tokens = self._token_decoder.get_strings(string_ids[is_displayed].tolist()) or [""]
        token_index_by_row = (is_displayed.cumsum(0) - 1).clamp_min(0)
        token_indices = token_index_by_row[codes.rows.cpu()]

        max_values = torch.zeros(self.sae.latents).scatter_reduce(0, latent_indices, values, "amax")
        active_count = int(max_values.count_nonzero())
        top_latents = max_values.topk(max(0, min(count, active_count))).indices
        examples = ActiveLatents()
        for flat_index in top_latents.tolist():
            mask = latent_indices == flat_index
            token_values = torch.zeros(len(tokens)).scatter_reduce(0, token_indices[mask], values[mask], "amax")
            max_index = int(token_values.argmax())
            latent = self._indexer.from_flat_index(flat_index)
            examples.append(Example(latent, max_values[flat_index].item(), max_index, tokens, token_values.tolist()))
        return examples

    @contextmanager
    def steering(self, latent: Latent, strength: float) -> Iterator[None]:
        """Within this context, add `strength * w_dec[latent]` at every token to each site that the latent writes."""
        [(layer_index, indices)] = self._group_by_layer([latent]).items()
        if not math.isfinite(strength):
            raise UserError(f"strength is {strength}.", "Pass a finite number near the latent's maximum activation.")

        def build_steering_codes(layer: Layer, x: Tensor) -> Codes:
            row_indices = indices.expand(len(x), 1)
            values = torch.full(row_indices.shape, float(strength), device=indices.device)
            return Codes.from_fixed_k(row_indices, values, len(layer.latents))

        with self._add_codes([layer_index], build_steering_codes):
            yield

    @contextmanager
    def ablating(self, *latents: Latent) -> Iterator[None]:
        """Within this context, subtract these latents' contribution. The SAE's reconstruction error is preserved."""
        indices_by_layer = self._group_by_layer(latents)

        def compute_negated_codes(layer: Layer, x: Tensor) -> Codes:
            codes = layer.encode(x)
            ablated_codes = codes.filter(torch.isin(codes.indices, indices_by_layer[layer.index]))
            return ablated_codes.with_values(-ablated_codes.values)

        with self._add_codes(indices_by_layer, compute_negated_codes):
            yield

    @contextmanager
    def replacing(
        self, output: OutputFunction | Sequence[OutputFunction] | None = None, where: Tensor | None = None
    ) -> Iterator[None]:
        """Within this context, replace the value at every output site. Later layers read the modified activations.

        Args:
            output: Computes the replacement from a layer's input, [tokens, width]: one function for all layers, or
                one for each. The default is the SAE.
            where: A boolean mask of the tokens to replace, [sequences, positions].
        """
        if output is None:
            codes_by_layer: dict[int, Codes] = {}
            output = [partial(layer.compute_output, codes_by_layer=codes_by_layer) for layer in self._layers]
        elif callable(output):
            output = [output] * len(self._layers)
        if len(output) != len(self._layers):
            raise UserError(
                f"output has {len(output)} functions, but there are {len(self._layers)} layers.",
                "Pass one function, or one for each layer.",
            )
        with self._intervene(dict(enumerate(output)), additive=False, token_mask=where):
            yield

    def attribute(
        self, text: str, target: str | int, *, baseline: str | int | None = None, centred: bool = False
    ) -> Attribution:
        """Return each latent's effect on the logit of `target` as the next token, from one backward pass.

            effect[position, latent] = z[position, latent] * d(logit) / dz[position, latent]

        The gradient is that of the unmodified model, so `-effect` is the first-order estimate of `ablating(latent)`.

        Args:
            text: The prompt.
            target: The text of one token, or its id.
            baseline: Another token, whose logit is subtracted.
            centred: Subtract the mean logit instead, which leaves out the effects that are common to all tokens.
        """
        if baseline is not None and centred:
            raise UserError("Both baseline and centred are set.", "Pass only one of them.")
        input_ids = self._tokenize_prompt(text)
        max_length = get_max_context_length(self.lm, self.tokenizer)
        if input_ids.numel() > max_length:
            raise UserError(f"text has {input_ids.numel():,} tokens.", f"Pass at most {max_length:,}.")
        vocabulary_size = self.lm.config.get_text_config().vocab_size
        target_id = resolve_token_id(target, "target", self.tokenizer, vocabulary_size)
        layer_codes: dict[int, Codes] = {}

        def build_zero_codes(layer: Layer, x: Tensor) -> Codes:
            """Return codes whose values are zero, and have a derivative of 1 with respect to the activations."""
            with torch.no_grad():
                codes = layer.encode(x)
            values = codes.values.clone().requires_grad_()
            layer_codes[layer.index] = codes.with_values(values)
            return codes.with_values(values - values.detach())

        layer_indices = range(len(self._layers))
        # Most models can apply their head to the last position alone.
        head_options = {"logits_to_keep": 1} if "logits_to_keep" in signature(self.lm.forward).parameters else {}
        with torch.enable_grad(), eval_mode(self.lm), self._add_codes(layer_indices, build_zero_codes):
            logits = self.lm(input_ids, use_cache=False, **head_options).logits[0, -1].float()
            logit = logits[target_id]
            if baseline is not None:
                logit = logit - logits[resolve_token_id(baseline, "baseline", self.tokenizer, vocabulary_size)]
            elif centred:
                logit = logit - logits.mean()
        activations = [layer_codes[index] for index in layer_indices]
        gradients = torch.autograd.grad(logit, [codes.values for codes in activations], materialize_grads=True)

        layer_effects = [
            codes.with_values(codes.values.detach().float() * gradient)
            for codes, gradient in zip(activations, gradients, strict=True)
        ]
        effects = Codes.concatenate_latents(layer_effects)
        tokens = [self.tokenizer.decode([token_id]) for token_id in input_ids[0].tolist()]
        return Attribution(logit.item(), tokens, effects.filter(effects.values != 0), self._indexer)

    def generate(self, prompt: str, tokens: int = 30, **options: Any) -> str:
        """Return at most `tokens` tokens of continuation. It is greedy, unless `options` for `lm.generate` differ."""
        input_ids = self._tokenize_prompt(prompt)
        default_options = {
            "max_new_tokens": tokens,
            "do_sample": False,
            "use_cache": True,
            "pad_token_id": self.tokenizer.pad_token_id or self.tokenizer.eos_token_id,
        }
        options = default_options | options
        output_ids = self.lm.generate(input_ids, attention_mask=torch.ones_like(input_ids), **options)
        return self.tokenizer.decode(output_ids[0, input_ids.shape[1] :])

    @torch.no_grad()
    def compute_promoted_tokens(self, latents: slice, count: int) -> Tensor:
        """Return the ids of the tokens whose logits each latent increases most, [latents, count].

        This is the logit lens: the decoder direction passes through the final norm and the unembedding only.
        """
        head = self.lm.get_output_embeddings() if self.is_causal else None
        if (
            head is None
            or isinstance(self.sae, SAESet)
            or len(self._layers) > 1
            or self._output_hook_names[0] not in RESIDUAL_STREAM_HOOKS
            or self.sae.out_width != head.weight.shape[1]
        ):
            raise UserError(
                "Promoted tokens are undefined for this model and site.",
                "Use a causal language model, and an SAE that writes to its residual stream.",
            )
        # Scale to unit RMS, so that the norm's epsilon is negligible.
        directions = self.sae.directions[latents].to(head.weight) * self.sae.out_width**0.5
        text_model = getattr(self.transformer, "language_model", self.transformer)
        norms = [module for module in text_model.children() if "Norm" in type(module).__name__]
        if norms:
            final_norm = norms[-1]
            norm_bias = final_norm(torch.zeros_like(directions[:1]))
            directions = final_norm(directions) - norm_bias
        # The head may be padded beyond the vocabulary. A shift that is common to all logits has no effect.
        unembedding = head.weight[: None if self.tokenizer is None else len(self.tokenizer)].float()
        unembedding = unembedding - unembedding.mean(0)
        _, token_ids = find_topk_similar(directions.float(), unembedding, min(count, len(unembedding)))
        return token_ids

    def _resolve_slices(self, sites: Sequence[SiteOrigin], widths: Sequence[int]) -> list[HookSlice]:
        return [HookSlice.from_origin(self.base_model, site, width) for site, width in zip(sites, widths, strict=True)]

    def _tokenize_prompt(self, prompt: str) -> Tensor:
        """Return the ids of a text that the model will continue, [1, positions]."""
        if not self.is_causal:
            raise UserError(f"{self.name} does not generate text.", "Call `.lm` on your own inputs.")
        prompt_ids = self.chunker.tokenize_prompt(prompt)
        if not prompt_ids:
            raise UserError(
                "The prompt is empty, and no BOS token precedes it.", "Pass a prompt of at least one token."
            )
        return torch.tensor([prompt_ids], device=self.lm.device)

    def _group_by_layer(self, latents: Sequence[Latent]) -> dict[int, Tensor]:
        """Map the index of each layer that has any of `latents` to their indices within that layer."""
        flat_indices = [self._indexer.to_flat_index(latent) for latent in latents]
        indices_by_layer = {}
        for layer in self._layers:
            indices = [index - layer.latents.start for index in flat_indices if index in layer.latents]
            if indices:
                indices_by_layer[layer.index] = torch.tensor(indices, device=self.sae.b_dec.device)
        return indices_by_layer

    @contextmanager
    def _add_codes(self, layer_indices: Collection[int], codes_fn: Callable[[Layer, Tensor], Codes]) -> Iterator[None]:
        """Within this context, decode `codes_fn(layer, x)` for these layers, and add it to the sites they write."""
        codes_by_layer: dict[int, Codes] = {}

        def compute_contribution(layer: Layer, x: Tensor) -> Tensor:
            if layer.index in layer_indices:
                codes_by_layer[layer.index] = codes_fn(layer, x)
            return layer.compute_contribution(x, codes_by_layer)

        output_fns = {
            layer.index: partial(compute_contribution, layer)
            for layer in self._layers
            if not layer.get_decoders().keys().isdisjoint(layer_indices)
        }
        with self._intervene(output_fns, additive=True):
            yield

    @contextmanager
    def _intervene(
        self, output_fns: Mapping[int, OutputFunction], *, additive: bool, token_mask: Tensor | None = None
    ) -> Iterator[None]:
        """Within this context, register the hooks of one `Intervention` for each layer index in `output_fns`."""
        with ExitStack() as stack:
            for index, output_fn in output_fns.items():
                input_slice = self._input_slices[index]
                output_slice = self._output_slices[index]
                intervention = Intervention(
                    input_slice,
                    output_slice,
                    output_fn,
                    additive=additive,
                    token_mask=token_mask,
                    chunker=self.chunker,
                    # The block already holds this tensor as its residual, so a new tensor would reach only the MLP.
                    in_place=self._output_hook_names[index] == "hook_resid_mid",
                )
                stack.enter_context(
                    self.transformer.register_forward_pre_hook(intervention.select_tokens, with_kwargs=True)
                )
                stack.enter_context(register_hook(self.base_model, input_slice.hook_point, intervention.read_input))
                stack.enter_context(register_hook(self.base_model, output_slice.hook_point, intervention.write_output))
                stack.enter_context(self.transformer.register_forward_hook(intervention.check_applied))
            yield
