import pytest

from sae.config.user_settings import load_user_settings
from sae.errors import UserError


@pytest.fixture
def config_path(tmp_path):
    return tmp_path / "config.toml"


@pytest.mark.parametrize(
    "config_text, overrides, expected_keys",
    [
        ("coefficient = 1\nseed = 1", {"l0": 4}, {"l0", "seed"}),
        ("l0 = 4", {"coefficient": 1}, {"coefficient"}),
        ("l0 = 4", {"coefficient": None}, {"l0"}),
        ("model = 'm'\nsite = 1\nstream = true", {"data": "x.npy"}, {"data"}),
        ("data = 'x.npy'\ntarget = 'y.npy'", {"model": "m"}, {"model"}),
        ("data = 'x.npy'", {"stream": True}, {"data", "stream"}),
        ("dataset = 'd'\nsplit = 'test'\ncolumn = 'c'", {"text": "a.txt"}, {"text"}),
        ("text = 'a.csv'\ncolumn = 'c'", {"text": "b.csv"}, {"text", "column"}),
        ("text = 'a.txt'", {"dataset": "d"}, {"dataset"}),
    ],
)
def test_overrides_discard_conflicting_file_settings(config_path, config_text, overrides, expected_keys):
    config_path.write_text(config_text)

    assert load_user_settings(config_path, overrides).to_dict().keys() == expected_keys


@pytest.mark.parametrize("config_text", ["data = 'x.npy'\ntarget = 'y.npy'", "site = 1\ntarget_site = 2"])
def test_requires_target_is_set_when_data_overrides_transcoder_config(config_path, config_text):
    config_path.write_text(config_text)

    settings = load_user_settings(config_path, {"data": "z.npy"})

    assert settings.requires_target
    assert settings.target is None
    assert not load_user_settings(config_path).requires_target


def test_has_explicit_samples_ignores_none():
    assert load_user_settings(None, {"samples": 10}).has_explicit_samples
    assert not load_user_settings(None, {"samples": None}).has_explicit_samples


def test_load_user_settings_rejects_unknown_override():
    with pytest.raises(UserError, match="Did you mean 'latents'"):
        load_user_settings(None, {"latnets": 4})
