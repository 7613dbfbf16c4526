import tomllib

import numpy as np
import pytest

from sae.config.schemas import TrainConfig, WorldConfig
from sae.config.toml_io import format_config, read_run_config, read_world_config
from sae.errors import UserError


def test_format_config_round_trips_through_read_run_config(tmp_path):
    config = TrainConfig(lr=1e-7, prefixes=(4, 16), seed=2**63 - 1)
    data_path = tmp_path / 'a "quoted" 🦜.npy'
    options = {"dotted.name": 1.5, "nested": {"sizes": [1, 2]}}
    config_path = tmp_path / "config.toml"
    config_path.write_text(format_config(config, data=data_path, options=options), encoding="utf-8")

    settings = read_run_config(config_path)

    assert TrainConfig.from_dict(settings) == config
    assert settings["data"] == str(data_path.resolve())
    assert settings["options"] == options


def test_format_config_omits_data_when_target_is_in_memory():
    settings = tomllib.loads(format_config(TrainConfig(), data="x.npy", target=np.zeros((2, 2))))

    assert settings.keys().isdisjoint({"data", "target"})


def test_format_config_round_trips_options_that_contain_none(tmp_path):
    options = {"a": None, "b": [1, None], "c": 1, "d": "null"}
    config_path = tmp_path / "config.toml"
    config_path.write_text(format_config(options=options))

    assert read_run_config(config_path)["options"] == options


@pytest.mark.parametrize(
    "config, read_config, message",
    [(WorldConfig(), read_run_config, "after --data"), (TrainConfig(), read_world_config, "before --data")],
)
def test_reader_rejects_other_type_of_config(tmp_path, config, read_config, message):
    config_path = tmp_path / "config.toml"
    config_path.write_text(format_config(config))

    with pytest.raises(UserError, match=message):
        read_config(config_path)


@pytest.mark.parametrize(
    "text, expected_optimizer",
    [("format = 1", "adam"), ("format = 1\noptimizer = 'rowwise'", "rowwise"), ("format = 2", None), ("l0 = 3", None)],
)
def test_read_run_config_selects_adam_only_for_version_1(tmp_path, text, expected_optimizer):
    config_path = tmp_path / "config.toml"
    config_path.write_text(text, encoding="utf-8")

    assert read_run_config(config_path).get("optimizer") == expected_optimizer
