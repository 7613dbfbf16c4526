from sae.runs.sweep_grid import expand_sweep_grid


def test_run_names_list_only_varied_settings():
    grid = expand_sweep_grid({"arch": ["topk"], "l0": [4.0, 8], "lr": 0.01})

    assert list(grid) == ["l0-4", "l0-8"]


def test_architecture_option_goes_only_to_architectures_that_take_it():
    grid = expand_sweep_grid({"arch": ["l1", "jumprelu"], "bandwidth": [0.3, 0.5]})

    assert list(grid) == ["l1", "jumprelu_bandwidth-0.3", "jumprelu_bandwidth-0.5"]
    assert "bandwidth" not in grid["l1"]


def test_data_seed_defaults_to_first_seed():
    grid = expand_sweep_grid({"seed": [7, 8]})

    assert [settings["data_seed"] for settings in grid.values()] == [7, 7]
