"""Declaration and validation of settings. Only the standard library is imported, so that `sae --help` is fast."""

import math
import numbers
import operator
import os
import types
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import MISSING, Field, dataclass, field, fields
from typing import Any, Self, get_args, get_origin

from sae.errors import UserError, format_suggestion

StrPath = str | os.PathLike[str]

BOUND_OPERATORS = {"at_least": operator.ge, "above": operator.gt, "below": operator.lt, "at_most": operator.le}
TYPE_DESCRIPTIONS = {bool: "true or false", float: "a number", int: "an integer", str: "a string"}


def setting(description: str, default: Any = None, **constraints: Any) -> Any:
    """Declare a field of a `Settings` dataclass.

    Args:
        description: The help text of the field's command-line flag.
        default: The default value, or `dataclasses.MISSING` if the setting is required.
        constraints: Any of the bounds `at_least`, `above`, `at_most` and `below`; `choices`, the valid values; and
            `sweepable`, whether `sae sweep` accepts a list of values.
    """
    return field(default=default, metadata={"description": description, **constraints})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Base class of the config dataclasses. Construction validates each field and converts it to its declared type."""

    def __post_init__(self) -> None:
        for config_field in fields(self):
            value = getattr(self, config_field.name)
            if value is not None:
                object.__setattr__(self, config_field.name, _parse_value(config_field, value))

    @classmethod
    def get_field_names(cls) -> list[str]:
        """Return the names of the settings, in declaration order."""
        return [config_field.name for config_field in fields(cls)]

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        """Build the config from the entries of `values` that name its fields. None selects the default."""
        arguments = {name: values[name] for name in cls.get_field_names() if values.get(name) is not None}
        for config_field in fields(cls):
            if config_field.default is MISSING and config_field.name not in arguments:
                flag = format_flag(config_field.name)
                raise UserError(f"{flag} is missing.", f"Pass {flag}: {config_field.metadata['description']}")
        return cls(**arguments)


def check_setting_names(names: Iterable[str], valid_names: Sequence[str], location: str = "") -> None:
    """Raise `UserError` if any of `names` is not valid. `location` is a suffix such as " in config.toml"."""
    for name in names:
        if name not in valid_names:
            raise UserError(
                f"Unknown setting {name!r}{location}.",
                f"{format_suggestion(name, valid_names)}Valid settings: {', '.join(valid_names)}.",
            )


def format_flag(name: str) -> str:
    """Return the command-line flag of a setting: "--dead-after" for "dead_after"."""
    return "--" + name.replace("_", "-")


def is_list_field(config_field: Field[Any]) -> bool:
    """Return whether the field holds several values, that is, whether its type is `tuple[T, ...]`."""
    return get_origin(_get_non_optional_type(config_field)) is tuple


def get_item_type(config_field: Field[Any]) -> Any:
    """Return `T` for a field of type `T` or `tuple[T, ...]`, with or without `| None`."""
    value_type = _get_non_optional_type(config_field)
    return get_args(value_type)[0] if is_list_field(config_field) else value_type


def _get_non_optional_type(config_field: Field[Any]) -> Any:
    if isinstance(config_field.type, types.UnionType):
        return get_args(config_field.type)[0]
    return config_field.type


def _parse_value(config_field: Field[Any], value: Any) -> Any:
    if not is_list_field(config_field):
        return _parse_item(config_field, value)
    if hasattr(value, "tolist"):  # A NumPy array or a tensor.
        value = value.tolist()
    items = value if isinstance(value, list | tuple) else [value]
    return tuple(_parse_item(config_field, item) for item in items)


def _parse_item(config_field: Field[Any], value: Any) -> Any:
    item_type = get_item_type(config_field)
    # `device` also accepts a `torch.device`, which cannot be named here without importing torch.
    if config_field.name != "device" and not _is_convertible(value, item_type):
        is_sweep_axis = isinstance(value, list | tuple) and config_field.metadata.get("sweepable")
        remedy = "To try several values, use `sae sweep`." if is_sweep_axis else ""
        raise UserError(f"{config_field.name} must be {TYPE_DESCRIPTIONS[item_type]}, not {value!r}.", remedy)
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    value = item_type(value)
    _check_constraints(config_field, value)
    return value


def _is_convertible(value: Any, item_type: type) -> bool:
    if isinstance(value, bool):
        return item_type is bool
    if isinstance(value, numbers.Integral):
        # An integer is a valid string setting, as in `site=6`.
        return item_type in (int, float, str)
    if isinstance(value, numbers.Real) and math.isfinite(value):
        # A float without a fractional part is a valid integer setting, as in `samples=2e6`.
        return item_type is float or (item_type is int and value == math.floor(value))
    return item_type is str and isinstance(value, str | os.PathLike)


def _check_constraints(config_field: Field[Any], value: Any) -> None:
    name = config_field.name
    constraints = config_field.metadata
    if "choices" in constraints and value not in constraints["choices"]:
        raise UserError(f"{name} must be one of {', '.join(constraints['choices'])}, not {value!r}.", "")
    for bound_name, compare in BOUND_OPERATORS.items():
        if bound_name in constraints and not compare(value, constraints[bound_name]):
            relation = bound_name.replace("_", " ")
            raise UserError(f"{name} must be {relation} {constraints[bound_name]}, not {value}.", "")
