from pathlib import Path

import pytest

from sae.cli.arguments import SAE_FILE_NAME, parse_arguments
from sae.formats import native


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run").mkdir()
    for name in ("x.npy", "y.npy", "settings.cfg", f"run/{native.FILE_NAME}"):
        Path(name).touch()


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("train c.toml --data x.npy", {"config": "c.toml", "data": "x.npy"}),
        ("train --data x.npy c.toml", {"config": "c.toml", "data": "x.npy"}),
        ("train --data x.npy settings.cfg", {"config": "settings.cfg", "data": "x.npy"}),
        ("train --data x.npy y.npy", {"config": None, "data": ["x.npy", "y.npy"]}),
        ("train --data world.toml", {"config": None, "data": "world.toml"}),
        ("train --data world.toml c.toml", {"config": "c.toml", "data": "world.toml"}),
        ("train --quiet c.toml", {"config": "c.toml", "quiet": True}),
        ("sweep --l0 1 2 c.toml", {"config": "c.toml", "l0": [1, 2]}),
    ],
)
def test_parse_arguments_identifies_positional_config(arguments, expected):
    options = parse_arguments([*arguments.split(), "--out", "new"])

    assert {name: options[name] for name in expected} == expected


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ("eval run --data x.npy y.npy", {"sae": "run", "data": ["x.npy", "y.npy"]}),
        ("eval --data x.npy a.safetensors", {"sae": "a.safetensors", "data": "x.npy"}),
        ("eval --data x.npy run --target x.npy y.npy", {"sae": "run", "target": ["x.npy", "y.npy"]}),
        ("eval --text a.txt run", {"sae": "run", "text": ["a.txt"]}),
    ],
)
def test_parse_arguments_identifies_positional_sae(arguments, expected):
    options = parse_arguments(arguments.split())

    assert {name: options[name] for name in expected} == expected


def test_parse_arguments_exits_when_eval_has_no_sae(capsys):
    with pytest.raises(SystemExit):
        parse_arguments(["eval", "--data", "x.npy"])

    assert "name the SAE" in capsys.readouterr().err


def test_sae_file_name_matches_native_format():
    assert SAE_FILE_NAME == native.FILE_NAME
