"""Division of a multi-site dataset or buffer among the members of a set, each of which uses one input site."""

import re
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sae.data.dataset import Activations
from sae.data.device_transfer import DeviceTransfer
from sae.data.multi_site import join_sites, split_sites
from sae.data.random_access_buffer import RandomAccessBuffer
from sae.data.shuffle_buffer import BufferState, ShuffleBuffer, ShuffleChunk
from sae.errors import UserError
from sae.layout import Layout
from sae.origin import Origin

RESERVED_NAMES = ("cache", "checkpoints", "tensorboard", "wandb")
"""The other subdirectories of a run directory."""


@dataclass(frozen=True, kw_only=True)
class SetMember:
    """The part of a multi-site row that belongs to one SAE: input site `index`, and target site `index` if any."""

    name: str
    """The member's key in an `SAESet`, and the name of its subdirectory."""
    index: int
    layout: Layout
    origin: Origin
    column_slices: tuple[slice, ...]
    """The columns of each site of `layout` within the multi-site row."""

    def select_columns(self, rows: Tensor) -> Tensor:
        """Return a contiguous copy of this member's columns of `rows`, [rows, width of all sites]."""
        return torch.cat([rows[:, columns] for columns in self.column_slices], dim=1)

    def select_dataset(self, dataset: Activations) -> Activations:
        """Return this member's sites of `dataset`. Reading them does not read the other sites."""
        inputs, targets = split_sites(dataset)
        selection = slice(self.index, self.index + 1)
        return join_sites(inputs[selection], targets[selection], dataset.name)


def list_set_members(layout: Layout, origin: Origin) -> list[SetMember]:
    """Return one member per input site. Raise UserError unless there are no targets, or one for each input."""
    input_count = len(layout.inputs)
    check_site_counts(input_count, len(layout.targets))

    members = []
    for index, name in enumerate(_get_member_names(origin, input_count)):
        selection = slice(index, index + 1)
        member = SetMember(
            name=name,
            index=index,
            layout=Layout(layout.inputs[selection], layout.targets[selection]),
            origin=Origin(origin.inputs[selection], origin.targets[selection]),
            column_slices=tuple(layout.column_slices[index::input_count]),
        )
        members.append(member)
    return members


def check_site_counts(input_count: int, target_count: int) -> None:
    """Raise UserError if there are targets, but not one for each input."""
    if target_count not in (0, input_count):
        raise UserError(
            f"One transcoder per site needs one target per input, but there are {input_count} inputs and "
            f"{target_count} targets.",
            "Pass equally many of both, in the same order.",
        )


class MemberBuffer(ShuffleBuffer):
    """One member's view of `shared_buffer`. It returns what a buffer of that member's sites alone would return.

    The training loop iterates over the shared buffer once for all members, and calls `select_columns` on each batch.
    """

    def __init__(self, shared_buffer: ShuffleBuffer, member: SetMember) -> None:
        name = f"{shared_buffer.name} (site {member.name})"
        super().__init__(name, member.layout, member.origin, shared_buffer.eval_row_count)
        self.member = member
        self.training_row_count = shared_buffer.training_row_count
        self.eval_indices = shared_buffer.eval_indices
        self.truth = shared_buffer.truth
        self._shared_buffer = shared_buffer
        # If every member read all sites from disk and discarded the others, the cost would be quadratic in the sites.
        self._site_buffer = None
        if isinstance(shared_buffer, RandomAccessBuffer):
            self._site_buffer = RandomAccessBuffer(member.select_dataset(shared_buffer.dataset), self.eval_row_count)

    @property
    def shared_buffer(self) -> ShuffleBuffer:
        return self._shared_buffer

    def select_columns(self, batch: Tensor) -> Tensor:
        return self.member.select_columns(batch)

    def compute_fingerprint(self) -> str:
        return self._shared_buffer.compute_fingerprint()

    def sample_rows(self, rng: np.random.Generator) -> Tensor:
        if self._site_buffer is not None:
            return self._site_buffer.sample_rows(rng)
        return self.select_columns(self._shared_buffer.sample_rows(rng))

    def iterate_eval_batches(self, batch_size: int) -> Iterator[Tensor]:
        if self._site_buffer is not None:
            return self._site_buffer.iterate_eval_batches(batch_size)
        return map(self.select_columns, self._shared_buffer.iterate_eval_batches(batch_size))

    def get_report_dataset(self) -> Activations:
        return self.member.select_dataset(self._shared_buffer.get_report_dataset())

    def iterate_chunks(
        self,
        batch_size: int,
        rng: np.random.Generator,
        transfer: DeviceTransfer,
        resume_state: BufferState | None = None,
    ) -> Generator[ShuffleChunk, None, None]:
        raise NotImplementedError("Iterate over shared_buffer, and call select_columns on each batch.")


def _get_member_names(origin: Origin, input_count: int) -> Sequence[str]:
    """Return the input sites as directory names, or their indices if the sites are unknown or not distinct."""
    sites = [site.site for site in origin.inputs if site.site is not None]
    names = [re.sub(r"[^\w.-]|^\.", "-", str(site)) for site in sites]
    if len(set(names) - {"", *RESERVED_NAMES}) == input_count:
        return names
    return [str(index) for index in range(input_count)]
