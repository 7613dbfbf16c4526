"""The checks that make the readers strict: what a reader does not understand is an error, never a default."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from sae.errors import UserError
from sae.models import SAE

MAX_LISTED_NAMES = 8


def build_unsupported_error(source: object, description: str) -> UserError:
    """Return the error for the path or hub id `source`, whose contents have the noun phrase `description`."""
    return UserError(
        f"{source} is in an unsupported format: {description}.",
        "Pass an SAE in a format that docs/other-frameworks.md lists.",
    )


def format_names(names: Collection[object]) -> str:
    """Return the first `names` in sorted order, separated by commas."""
    sorted_names = sorted(map(str, names))
    ellipsis = ", ..." if len(sorted_names) > MAX_LISTED_NAMES else ""
    return ", ".join(sorted_names[:MAX_LISTED_NAMES]) + ellipsis


def reject_unknown_tensors(path: Path, unused: Mapping[str, Any]) -> None:
    """Raise UserError unless `unused`, the entries of the file `path` that a reader did not pop, is empty."""
    if unused:
        raise UserError(
            f"{path} has tensors that its format and config do not define: {format_names(unused)}.",
            "Ignoring them could change the SAE's output. Pass files that the framework itself wrote.",
        )


def check_setting(path: Path, name: str, value: object, supported_values: Collection[object]) -> None:
    """Raise UserError unless `value`, the setting `name` in the config at `path`, is one of `supported_values`."""
    if value not in list(supported_values):
        raise UserError(
            f"{path} has the unsupported {name} {value!r}.",
            f"Pass an SAE whose {name} is one of: {', '.join(map(str, supported_values))}.",
        )


def resolve_setting(path: Path, name: str, values_by_source: Mapping[str, Any]) -> Any:
    """Return the value of a setting that several sources may state, or None if none does.

    Args:
        path: The SAE's file, for the error message.
        name: The setting's name.
        values_by_source: The key is a noun phrase, such as "its config". The value is None if it is not stated.

    Raises:
        UserError: Two sources disagree.
    """
    stated = {source: value for source, value in values_by_source.items() if value is not None}
    if len(set(stated.values())) > 1:
        statements = " but ".join(f"{value!r} in {source}" for source, value in stated.items())
        raise UserError(f"{path} is ambiguous: {name} is {statements}.", "Pass files that belong to the same SAE.")
    return next(iter(stated.values()), None)


def check_declared_shape(path: Path, model: SAE, input_width: int | None, latent_count: int | None) -> None:
    """Raise UserError if a config declares other sizes than the weights at `path` have. None is not checked."""
    resolve_setting(path, "the input width", {"its config": input_width, "its weights": model.width})
    resolve_setting(path, "the number of latents", {"its config": latent_count, "its weights": model.latents})
