"""Checkpointing of state that consists of tensors updated in place."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from torch import Tensor


class TensorState(ABC):
    """A component whose whole state is a fixed set of tensors.

    `state_dict` is the only list of these tensors. It serves checkpoints and the rollback of a CUDA graph. A graph
    captures their addresses, so a subclass must update them in place and never rebind them.
    """

    @abstractmethod
    def state_dict(self) -> dict[str, Tensor]:
        """Return the live tensors by checkpoint key. The keys are part of the checkpoint format."""

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Copy this component's tensors from `state`, which may also hold other keys."""
        copy_tensors(self.state_dict(), state)


def copy_tensors(destinations: Mapping[str, Tensor], state: Mapping[str, Any]) -> None:
    """Copy `state[key]` into each of `destinations`, in place."""
    for key, destination in destinations.items():
        destination.copy_(state[key].view_as(destination))
