"""`SAESet`: independent SAEs or transcoders of several sites, such as one for every block of a model."""

from collections.abc import Iterator, Mapping
from pathlib import PurePath

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from sae.codes import Codes
from sae.errors import UserError
from sae.layout import Layout
from sae.lm.hook_points import split_block_site
from sae.models.base import SAE
from sae.origin import Origin


class SAESet(nn.Module):
    """An ordered mapping from names to SAEs. `sae_set["h.3.mlp"]` selects by name, and `sae_set[3]` by block index.

    The set as a whole takes and returns its members' sites concatenated, as a crosscoder does. Each member reads and
    writes only its own columns.

    Args:
        members: The SAEs by name, in the order of their columns. Either all are transcoders or none is.
    """

    def __init__(self, members: Mapping[str, SAE]) -> None:
        super().__init__()
        if len({member.layout.is_transcoder for member in members.values()}) != 1:
            raise UserError(
                "members is empty, or mixes transcoders and autoencoders.", "Pass at least one SAE, all of one kind."
            )
        invalid_names = [name for name in members if not is_member_name(name)]
        if invalid_names:
            raise UserError(f"A member is named {invalid_names[0]!r}.", "Use strings that are valid directory names.")
        self._names = list(members)
        # `nn.ModuleDict` rejects the periods in site names.
        self._members = nn.ModuleList(members.values())

    def keys(self) -> list[str]:
        return list(self._names)

    def values(self) -> list[SAE]:
        return [member for member in self._members if isinstance(member, SAE)]

    def items(self) -> list[tuple[str, SAE]]:
        return list(zip(self._names, self.values(), strict=True))

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __getitem__(self, key: str | int) -> SAE:
        matches = [member for name, member in self.items() if name == str(key)]
        if not matches:
            matches = [member for member in self.values() if _get_block_index(member) == key]
        if len(matches) != 1:
            raise KeyError(f"{key!r} matches {len(matches)} members. The names are: {', '.join(self._names)}.")
        return matches[0]

    @property
    def layout(self) -> Layout:
        """The inputs of all members, followed by their targets."""
        inputs = tuple(width for member in self.values() for width in member.layout.inputs)
        targets = tuple(width for member in self.values() for width in member.layout.targets)
        return Layout(inputs, targets)

    @property
    def origin_record(self) -> Origin:
        """The origin of each site of `layout`."""
        inputs = tuple(site for member in self.values() for site in member.origin_record.inputs)
        targets = tuple(site for member in self.values() for site in member.origin_record.targets)
        return Origin(inputs, targets)

    @property
    def latents(self) -> int:
        """The total number of latents."""
        return sum(member.latents for member in self.values())

    @property
    def centre(self) -> Tensor:
        """A copy of the members' centres, concatenated."""
        return torch.cat([member.centre for member in self.values()])

    @property
    def b_dec(self) -> Tensor:
        """A copy of the members' decoder biases, concatenated."""
        return torch.cat([member.b_dec for member in self.values()])

    def forward(self, x: Tensor | ArrayLike) -> Tensor:
        """Return the concatenated outputs, [..., sum of d_out], for the concatenated inputs `x`, [..., sum of d_in]."""
        pairs = self._split_columns(x, [member.width for member in self.values()], "activations")
        return torch.cat([member(columns) for member, columns in pairs], dim=-1)

    def encode(self, x: Tensor | ArrayLike) -> Tensor:
        """Return the concatenated dense activations, [..., sum of latents], for `x`, [..., sum of d_in]."""
        pairs = self._split_columns(x, [member.width for member in self.values()], "activations")
        return torch.cat([member.encode(columns) for member, columns in pairs], dim=-1)

    def encode_sparse(self, x: Tensor | ArrayLike) -> Codes:
        """Return the nonzero entries of `encode(x)`, without allocating the dense array."""
        pairs = self._split_columns(x, [member.width for member in self.values()], "activations")
        return Codes.concatenate_latents([member.encode_sparse(columns) for member, columns in pairs])

    def run(self, x: Tensor | ArrayLike) -> tuple[Codes, Tensor]:
        """Return the results of `encode_sparse` and `forward`."""
        pairs = self._split_columns(x, [member.width for member in self.values()], "activations")
        codes, outputs = zip(*(member.run(columns) for member, columns in pairs), strict=True)
        return Codes.concatenate_latents(codes), torch.cat(outputs, dim=-1)

    def decode(self, z: Tensor | ArrayLike) -> Tensor:
        """Apply each member's `SAE.decode` to its columns of the dense `z`, [..., sum of latents]."""
        pairs = self._split_columns(z, [member.latents for member in self.values()], "codes")
        return torch.cat([member.decode(columns) for member, columns in pairs], dim=-1)

    def extra_repr(self) -> str:
        return f"names={self._names}"

    def _split_columns(
        self, array: Tensor | ArrayLike, widths: list[int], description: str
    ) -> list[tuple[SAE, Tensor]]:
        tensor = torch.as_tensor(array)
        if tensor.shape[-1:] != (sum(widths),):
            raise UserError(
                f"This set takes {description} of width {' + '.join(map(str, widths))}, "
                f"but these have shape {tuple(tensor.shape)}.",
                f"Concatenate the {description} of all members, or select one, as in sae_set[{self._names[0]!r}].",
            )
        return list(zip(self.values(), tensor.split(widths, dim=-1), strict=True))


def is_member_name(name: object) -> bool:
    """Return whether `name` can be the name of a member's subdirectory."""
    return isinstance(name, str) and name not in ("", "..") and PurePath(name).name == name


def _get_block_index(member: SAE) -> int | None:
    block_site = split_block_site(str(member.origin_record.inputs[0].site))
    return None if block_site is None else block_site[0]
