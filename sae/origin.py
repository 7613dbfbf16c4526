"""Typed records of how activations were produced: the model, the hook point and the capture settings.

Caches, SAE files and exports store an origin as JSON, through `Origin.to_dict` and `Origin.from_dict`. To record
another property, add an optional field to `SiteOrigin`: validation and serialization follow from its annotation.
"""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NoReturn

import numpy as np

from sae.errors import UserError


@dataclass(frozen=True, kw_only=True)
class SiteOrigin:
    """The origin of the activations at one hook point. A field is None when it is unknown.

    The field names are the stored keys, and the field order is the stored order.

    Raises:
        ValueError: A value does not have the annotated type.
    """

    model: str | None = None
    """The language model's hub id or absolute path."""
    revision: str | None = None
    """The branch, tag or commit of `model` that was requested. None is the default branch."""
    model_type: str | None = None
    """The `model_type` in the config of the text model, such as "gemma2". It is never inferred from the name."""
    weights_checksum: str | None = None
    """Identifies the model's weights, whatever its name or directory."""
    dtype: str | None = None
    """The dtype of the model's weights during capture, such as "bfloat16"."""
    site: str | int | None = None
    """The hook point, as the user or the other framework named it."""
    module: str | None = None
    """The name of the module that `site` resolved to."""
    side: str | None = None
    """Which tensor of `module` was captured: "input", "output" or "normalised"."""
    context: int | None = None
    """The sequence length, in tokens."""
    prepend_bos: bool | None = None
    """Whether each sequence of a text starts with BOS. If None, it does when the tokenizer has a BOS token."""
    tokenizer_prefix: bool | None = None
    """If True and `prepend_bos` is None, sequences start with BOS only if the tokenizer adds it by default."""
    keep_special: bool | None = None
    """Whether the activations of special tokens and of the first position were kept. None is treated as False."""
    position_slice: tuple | None = None
    """The `(start, stop, step)` of the positions that were kept, as in SAELens' `seqpos_slice`.

    If it is set, it alone determines whether an ordinary token at position 0 is kept.
    """
    roles: tuple | None = None
    """The chat roles whose tokens were kept. None is all tokens."""
    text_checksum: str | None = None
    """The checksum of the first document that was read from a `datasets` dataset. It identifies the dataset's split."""
    shuffle_seed: int | None = None
    """The seed with which that split was shuffled. None is its stored order."""
    token_count: int | None = None
    """An upper bound on the number of rows that were read from that split. None is all rows."""
    tokens: bool | None = None
    """False if the cache has no token ids, because it was recorded from a plain `nn.Module`."""
    centred: bool | None = None
    """Whether each activation vector had its mean subtracted, as in TransformerLens."""
    value_bias_folded: bool | None = None
    """Whether the value bias was removed from `hook_z`, as by TransformerLens' `fold_value_biases`."""
    head: int | None = None
    """The attention head, if the activations are the columns of one head."""
    extra: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """Stored keys that are not fields. They are preserved when the record is written again."""

    def __post_init__(self) -> None:
        for name, expected_type in _STORED_FIELD_TYPES.items():
            value = getattr(self, name)
            if not isinstance(value, expected_type):
                raise ValueError(f"the origin's {name} is {value!r}, but must have type {expected_type}")
        if self.position_slice is not None:
            _validate_position_slice(self.position_slice)
        if not all(isinstance(role, str) for role in self.roles or ()):
            raise ValueError(f"the origin's roles are {self.roles!r}, but must be strings")

    def compute_position_mask(self, positions: np.ndarray) -> np.ndarray:
        """Return which of `positions` are in `position_slice`. Without a stop, the slice extends beyond `context`."""
        if self.position_slice is None:
            return np.ones(positions.shape, bool)
        position_slice = slice(*self.position_slice)
        start, stop, step = position_slice.indices(self.context or sys.maxsize)
        mask = (positions >= start) & ((positions - start) % step == 0)
        return mask if position_slice.stop is None else mask & (positions < stop)

    @classmethod
    def from_dict(cls, stored: object) -> "SiteOrigin":
        """Parse the stored form of one site. Raise ValueError if it is malformed."""
        if not isinstance(stored, Mapping):
            raise ValueError(f"the origin of a site must be a dictionary, but is {stored!r}")
        known = {key: value for key, value in stored.items() if key in _STORED_FIELD_TYPES}
        known = {key: tuple(value) if isinstance(value, list) else value for key, value in known.items()}
        extra = {key: value for key, value in stored.items() if key not in _STORED_FIELD_TYPES}
        return cls(**known, extra=extra)

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form, which omits the unknown fields."""
        values = {name: getattr(self, name) for name in _STORED_FIELD_TYPES}
        known = {name: value for name, value in values.items() if value is not None}
        known = {name: list(value) if isinstance(value, tuple) else value for name, value in known.items()}
        return {**known, **self.extra}


_STORED_FIELD_TYPES: dict[str, Any] = {spec.name: spec.type for spec in fields(SiteOrigin) if spec.name != "extra"}


@dataclass(frozen=True)
class Origin:
    """The origin of every site in a row of activations, in the order of the row's `Layout`.

    `Origin()` is one site about which nothing is known, such as an array that the user passed.
    """

    inputs: tuple[SiteOrigin, ...] = (SiteOrigin(),)
    """The sites that the encoder reads. There is at least one."""
    targets: tuple[SiteOrigin, ...] = ()
    """The sites that a transcoder predicts."""

    def __post_init__(self) -> None:
        if not self.inputs:
            raise ValueError("the origin has no input site")

    @property
    def sites(self) -> tuple[SiteOrigin, ...]:
        """The inputs, followed by the targets."""
        return self.inputs + self.targets

    @property
    def outputs(self) -> tuple[SiteOrigin, ...]:
        """The sites that the decoder writes: the targets of a transcoder, and otherwise the inputs."""
        return self.targets or self.inputs

    @property
    def is_empty(self) -> bool:
        """Whether the record holds no information."""
        return self == Origin()

    def map_sites(self, transform: Callable[[SiteOrigin], SiteOrigin]) -> "Origin":
        """Return a copy with `transform` applied to every site."""
        inputs = tuple(transform(site) for site in self.inputs)
        targets = tuple(transform(site) for site in self.targets)
        return Origin(inputs, targets)

    @classmethod
    def from_dict(cls, stored: object) -> "Origin":
        """Parse either stored form (see `to_dict`). Raise ValueError if it is malformed."""
        if not isinstance(stored, Mapping):
            raise ValueError(f"the origin must be a dictionary, but is {stored!r}")
        if "inputs" not in stored and "targets" not in stored:
            return cls((SiteOrigin.from_dict(stored),))
        return cls(_parse_sites(stored, "inputs"), _parse_sites(stored, "targets"))

    def to_dict(self) -> dict[str, Any]:
        """Return the stored form: the only site's dictionary, or `{"inputs": [...], "targets": [...]}`."""
        if len(self.sites) == 1:
            return self.inputs[0].to_dict()
        return {
            "inputs": [site.to_dict() for site in self.inputs],
            "targets": [site.to_dict() for site in self.targets],
        }

    def to_read_only_dict(self) -> dict[str, Any]:
        """Return the stored form for the public `origin` attributes, where an edit in place would be lost."""
        stored = self.to_dict()
        if len(self.sites) > 1:
            stored = {key: [_ReadOnlyDict(site) for site in sites] for key, sites in stored.items()}
        return _ReadOnlyDict(stored)


def check_site_order(expected: Origin, actual: Origin) -> None:
    """Raise UserError if `actual` has the sites of `expected` in a different order.

    Sites often have equal widths, so comparing layouts does not detect this.
    """
    expected_names = [_format_site(site) for site in expected.sites]
    actual_names = [_format_site(site) for site in actual.sites]
    if expected_names != actual_names and sorted(expected_names) == sorted(actual_names):
        raise UserError(
            "The sites are in a different order than in training.",
            f"Pass them in this order: {', '.join(expected_names)}.",
        )


def _validate_position_slice(position_slice: tuple) -> None:
    has_three_bounds = len(position_slice) == 3 and all(isinstance(bound, int | None) for bound in position_slice)
    if not has_three_bounds or (position_slice[2] is not None and position_slice[2] < 1):
        raise ValueError(
            f"the origin's position_slice is {position_slice!r}, but must be (start, stop, step) with step >= 1"
        )


def _format_site(site: SiteOrigin) -> str:
    return f"{site.model} {site.module} {site.side}"


def _parse_sites(stored: Mapping[str, Any], key: str) -> tuple[SiteOrigin, ...]:
    sites = stored.get(key, ())
    if not isinstance(sites, list | tuple):
        raise ValueError(f"the origin's {key} must be a list, but is {sites!r}")
    return tuple(SiteOrigin.from_dict(site) for site in sites)


class _ReadOnlyDict(dict[str, Any]):
    """A dictionary that rejects mutation. Unlike `MappingProxyType`, it supports JSON, pickling and copying."""

    def _reject_mutation(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("origin is read-only. Assign a new dictionary: model.origin = model.origin | {key: value}.")

    __setitem__ = __delitem__ = __ior__ = _reject_mutation
    clear = pop = popitem = setdefault = update = _reject_mutation

    def __reduce__(self) -> tuple[Any, ...]:
        # Copies are plain, mutable dictionaries.
        return dict, (dict(self),)
