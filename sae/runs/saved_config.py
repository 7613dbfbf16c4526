"""Writing `config.toml`, from which a run can be repeated."""

from dataclasses import replace

from sae.config.fields import Settings
from sae.config.schemas import CaptureConfig, TrainConfig
from sae.config.toml_io import format_config
from sae.data.synthetic.world import World
from sae.formats import native
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import RunSpec
from sae.utils.filesystem import write_bytes_atomic


def write_run_config(
    directory: RunDirectory, spec: RunSpec, train_config: TrainConfig, capture_config: CaptureConfig | None
) -> None:
    """Write the run's settings. An SAE or a `World` that was passed as an object is saved beside them.

    Args:
        directory: The directory of one run. It is created if it does not exist.
        spec: Supplies the data sources, the custom options and the pretrained SAE.
        train_config: The run's settings, with every default resolved.
        capture_config: The capture settings, if the activations come from a model.
    """
    directory.path.mkdir(exist_ok=True)

    if spec.pretrained_sae is not None and not train_config.init:
        native.write_sae(spec.pretrained_sae, directory.pretrained_sae_path)
        train_config = replace(train_config, init=str(directory.pretrained_sae_path))

    data = spec.settings.data
    if isinstance(data, World):
        write_bytes_atomic(directory.world_config_path, format_config(data.config).encode())
        data = directory.world_config_path

    configs: list[Settings] = [train_config] if capture_config is None else [capture_config, train_config]
    text = format_config(
        *configs,
        data=data,
        target=spec.settings.target,
        column=spec.settings.data_column,
        options=spec.settings.options,
    )
    write_bytes_atomic(directory.config_path, text.encode())
