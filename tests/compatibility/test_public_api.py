"""The Python names of release 0.5. Programs that use them must keep working."""

import inspect
import json
import pkgutil

import pytest

import sae
from tests.helpers.files import SAMPLES_DIRECTORY

SIGNATURES = json.loads((SAMPLES_DIRECTORY / "v5/signatures.json").read_text(encoding="utf-8"))
"""Each callable's parameter names; those after `*` are keyword-only."""
CLASSES = ["SAE", "Codes", "Run", "World", "UserError", "Above", "Top", "BatchTop", "Terms"]


def find_missing_attributes(instance, names):
    return [name for name in names.split() if not hasattr(instance, name)]


@pytest.mark.parametrize("name", SIGNATURES)
def test_released_callable_keeps_its_parameters(name):
    positional, _, keyword_only = (part.split() for part in SIGNATURES[name].partition("*"))

    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters

    actual = [parameter.name for parameter in parameters.values() if parameter.kind == parameter.POSITIONAL_OR_KEYWORD]
    assert actual[: len(positional)] == positional
    assert set(keyword_only) <= parameters.keys()


def test_all_lists_released_names():
    functions = {name.removeprefix("sae:") for name in SIGNATURES if name.startswith("sae:") and "." not in name}

    assert functions | set(CLASSES) <= set(sae.__all__)
    assert all(inspect.isclass(getattr(sae, name)) for name in CLASSES)
    assert issubclass(sae.UserError, ValueError)


def test_no_module_hides_public_function():
    assert not {module.name for module in pkgutil.iter_modules(sae.__path__)} & set(sae.__all__)


def test_results_keep_released_attributes(trained_run, activations):
    model = trained_run.sae
    model_attributes = "directions layout name options origin latents width w_enc b_enc w_dec b_dec centre w_skip"
    class_attributes = "OPTIONS START_COEFFICIENT LR_SHARE RECYCLE UNTANGLE IN_ACTIVATION_UNITS"
    config_attributes = "arch latents l0 coefficient samples batch lr warmup decay resample dead_after seed device"

    assert find_missing_attributes(trained_run, "sae metrics details config history folder") == []
    assert find_missing_attributes(trained_run.config, config_attributes) == []
    assert find_missing_attributes(model, f"{model_attributes} {class_attributes}") == []
    assert find_missing_attributes(model.encode_sparse(activations[:2]), "indices values rows offsets") == []
    assert model.shard.whole(model.b_enc) is model.b_enc
    assert model.layout.inputs == (32,)
