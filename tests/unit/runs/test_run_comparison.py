import pytest

from sae.runs.run_comparison import describe_differences, find_varied_settings
from sae.runs.run_directory import RunDirectory


def describe_configs(configs, tmp_path):
    """Return the differences of runs that have no resume record."""
    return describe_differences([RunDirectory(tmp_path / "run")] * len(configs), configs)


def test_find_varied_settings_separates_derived_defaults():
    configs = [
        {"arch": "l1", "latents": latents, "dead_after": 50 * latents, "lr": lr, "device": device}
        for latents in (32, 64)
        for lr, device in ((0.1, "cpu"), (0.2, "cuda"))
    ]

    varied_settings, dependent_settings = find_varied_settings(configs)

    assert varied_settings == {"latents": [32, 32, 64, 64], "lr": [0.1, 0.2, 0.1, 0.2]}
    assert dependent_settings == ["dead_after"]


@pytest.mark.parametrize(
    "name, values, expected_scale",
    [
        ("lr", [0.1, 0.2], "log"),
        ("latents", [32, 64], "linear"),
        ("latents", [32, 1024], "log"),
        ("untangle", [0, 1, 100], "linear"),
        ("seed", [1, 2], "category"),
        ("resample", ["none", "classic"], "category"),
        ("robust", [False, True], "category"),
        ("auxk", [None, 0.5], "category"),
    ],
)
def test_describe_differences_selects_axis_scale(name, values, expected_scale, tmp_path):
    (axis,) = describe_configs([{name: value} for value in values], tmp_path)["axes"]

    assert (axis["name"], axis["scale"]) == (name, expected_scale)


def test_describe_differences_identifies_streams_by_capture_settings(tmp_path):
    configs = [{"stream": True, "model": "gpt2", "site": [site]} for site in ("3", "6", "3")]

    differences = describe_configs(configs, tmp_path)

    assert differences["axes"] == [{"name": "data", "scale": "category", "values": [1, 2, 1]}]
    assert differences["datasets"][1].startswith("model gpt2; site 6")
