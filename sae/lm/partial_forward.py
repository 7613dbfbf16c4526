"""Forward passes that skip a part of a causal language model: its early blocks, or everything before its head."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

DRY_RUN_TOKEN_IDS = ((0, 1, 2),)


class BlockCache:
    """Stores the outputs of `blocks` in one forward pass, so that later passes on the same tokens skip them."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.blocks = blocks
        self._outputs: dict[nn.Module, Any] = {}

    @classmethod
    @torch.no_grad()
    def create_verified(cls, base_model: Any, blocks: Sequence[nn.Module]) -> "BlockCache":
        """Return a cache of `blocks`, or an empty one if skipping them changes the output of `base_model`.

        That happens if a block has side effects, such as storing keys and values that a later block reads.
        """
        cache = cls(blocks)
        input_ids = torch.tensor(DRY_RUN_TOKEN_IDS, device=base_model.device)
        with cache.recording():
            expected = base_model(input_ids=input_ids, use_cache=False)[0]
        try:
            with cache.replaying():
                actual = base_model(input_ids=input_ids, use_cache=False)[0]
        except (KeyError, IndexError, TypeError, AttributeError):
            return cls([])
        return cache if torch.allclose(actual, expected, atol=1e-5) else cls([])

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Within this context, store the output of each block."""

        def store_output(block: nn.Module, _args: Any, output: Any) -> None:
            self._outputs[block] = _clone_tensors(output)

        with ExitStack() as stack:
            for block in self.blocks:
                # Other hooks run again when the output is replayed, so it is stored before they modify it.
                stack.enter_context(block.register_forward_hook(store_output, prepend=True))
            yield

    @contextmanager
    def replaying(self) -> Iterator[None]:
        """Within this context, each block returns its stored output. Its hooks still run."""
        with ExitStack() as stack:
            for block, output in self._outputs.items():
                stack.enter_context(_replace_forward(block, partial(_clone_tensors, output)))
            yield


class LogitHead:
    """Computes logits from final hidden states with the model's own code, which may scale or soft-cap them.

    Args:
        lm: A causal language model.
        transformer: The submodule whose output the head of `lm` reads.
    """

    def __init__(self, lm: Any, transformer: nn.Module) -> None:
        self._lm = lm
        self._transformer = transformer
        self._input_ids = torch.tensor(DRY_RUN_TOKEN_IDS, device=lm.device)
        with torch.no_grad():
            self._output_template = transformer(input_ids=self._input_ids, use_cache=False)

    def compute_log_probs(self, hidden_states: Tensor) -> Tensor:
        """Return float32 log-probabilities, [tokens, vocabulary], for `hidden_states`, [tokens, width]."""
        output = copy.copy(self._output_template)
        output.last_hidden_state = hidden_states[None]
        with _replace_forward(self._transformer, lambda: output):
            logits = self._lm(input_ids=self._input_ids, use_cache=False).logits
        return logits.squeeze(0).float().log_softmax(1)


def _clone_tensors(output: Any) -> Any:
    """Copy the tensors in `output`, because the next block may modify its input in place."""
    return tree_map_only(Tensor, Tensor.clone, output)


@contextmanager
def _replace_forward(module: nn.Module, get_output: Callable[[], Any]) -> Iterator[None]:
    # With a device map, `forward` is already an attribute of the instance.
    instance_forward = vars(module).get("forward")
    module.forward = lambda *_args, **_kwargs: get_output()
    try:
        yield
    finally:
        if instance_forward is None:
            del module.forward
        else:
            module.forward = instance_forward
