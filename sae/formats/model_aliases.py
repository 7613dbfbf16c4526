"""The hub ids of the models that other frameworks' files name by a TransformerLens alias."""

import functools
import tomllib
from importlib import resources


def resolve_model_alias(model_name: str | None) -> str | None:
    """Return the hub id for an alias such as "mistral-7b", in any letter case. Other names are unchanged."""
    if model_name is None:
        return None
    return _load_aliases().get(model_name.lower(), model_name)


@functools.cache
def _load_aliases() -> dict[str, str]:
    """Return the hub id of each lowercase alias."""
    text = resources.files("sae.formats").joinpath("model_aliases.toml").read_text(encoding="utf-8")
    hub_ids = {}
    for owner, repositories in tomllib.loads(text).items():
        for repository_name, aliases in repositories.items():
            for alias in (repository_name.lower(), *aliases):
                hub_ids[alias] = f"{owner}/{repository_name}"
    return hub_ids
