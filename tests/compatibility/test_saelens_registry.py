"""The layouts in SAELens' registry load as they do in SAELens. `scripts/check_registry.py` covers all entries."""

import runpy
import sys

import pytest

from sae.formats.model_aliases import resolve_model_alias
from sae.formats.releases import get_corrections
from tests.helpers.files import REPOSITORY_ROOT


@pytest.mark.filterwarnings("ignore:\\s*This SAE has non-empty model_from_pretrained_kwargs")
def test_one_entry_per_layout_agrees_with_saelens(monkeypatch, capsys):
    pytest.importorskip("sae_lens")
    monkeypatch.syspath_prepend(REPOSITORY_ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", ["check_registry.py", "--sample", "layout"])

    runpy.run_path(str(REPOSITORY_ROOT / "scripts/check_registry.py"), run_name="__main__")

    output = capsys.readouterr().out
    assert "failed: 0 entries" in output
    assert "gemma-scope" not in output.partition("Rejected releases:")[2]


def test_corrections_have_every_scale_and_normalization_in_registry(tmp_path):
    registry = pytest.importorskip("sae_lens.loading.pretrained_saes_directory").get_pretrained_saes_directory()

    for release in (release for release in registry.values() if release.conversion_func is None):
        corrections = get_corrections(tmp_path / release.repo_id / "directory")
        scales = {release.saes_map[sae_id]: scale for sae_id, scale in release.norm_scaling_factor.items()}
        overrides = {key: value for key, value in (release.config_overrides or {}).items() if key != "dataset_path"}
        assert corrections.activation_scales == scales
        assert corrections.config == overrides


def test_model_aliases_match_transformer_lens():
    aliases_by_hub_id = pytest.importorskip("transformer_lens.supported_models").MODEL_ALIASES
    expected = {alias: hub_id for hub_id, aliases in aliases_by_hub_id.items() for alias in aliases if "/" in hub_id}

    assert {alias: resolve_model_alias(alias) for alias in expected} == expected
