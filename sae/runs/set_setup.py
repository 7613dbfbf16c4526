"""The settings and the data of each member of a set, and the config files that record them."""

from collections.abc import Sequence
from dataclasses import asdict, replace

from sae.config.paths import is_path_or_path_list
from sae.config.schemas import CaptureConfig, TrainConfig
from sae.config.user_settings import UserSettings
from sae.data.multi_site import split_sites
from sae.data.set_members import MemberBuffer, list_set_members
from sae.data.shuffle_buffer import ShuffleBuffer
from sae.errors import UserError
from sae.formats import set_manifest
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import RunSpec
from sae.runs.saved_config import write_run_config
from sae.training.trainer import Trainer


def assign_buffers(
    configs: Sequence[TrainConfig], buffer: ShuffleBuffer
) -> tuple[list[TrainConfig], list[ShuffleBuffer]]:
    """Return the config and the buffer of each SAE. A set's config becomes that of an ordinary run at each site."""
    config = configs[0]
    if not config.is_set:
        return list(configs), [buffer] * len(configs)
    if config.transcoders and not buffer.layout.is_transcoder:
        raise UserError(
            f"--transcoders needs the MLP outputs, but {buffer.name} has no target.",
            "Pass --target, or capture with --model and --text instead of --data.",
        )
    members = list_set_members(buffer.layout, buffer.origin_record)
    member_config = replace(config, per_site=None, transcoders=None)
    return [member_config] * len(members), [MemberBuffer(buffer, member) for member in members]


def get_member_names(trainers: Sequence[Trainer]) -> list[str]:
    """Return the name of each trainer's member, or an empty list if the trainers are not those of a set."""
    return [trainer.buffer.member.name for trainer in trainers if isinstance(trainer.buffer, MemberBuffer)]


def build_set_config(spec: RunSpec, member_configs: Sequence[TrainConfig]) -> TrainConfig:
    """Return the set's config, with each default resolved unless it differs between members of different widths."""
    first_settings, *other_settings = map(asdict, member_configs)
    shared_settings = {
        name: value
        for name, value in first_settings.items()
        if value is not None and all(settings[name] == value for settings in other_settings)
    }
    return replace(spec.configs[0], **shared_settings)


def write_set_configs(
    directory: RunDirectory,
    spec: RunSpec,
    trainers: Sequence[Trainer],
    member_configs: Sequence[TrainConfig],
    capture_config: CaptureConfig | None,
) -> None:
    """Write the manifest, the config that repeats the whole set, and the config that repeats each member alone."""
    member_names = get_member_names(trainers)
    set_manifest.write_member_names(directory.path, member_names)
    write_run_config(directory, spec, build_set_config(spec, member_configs), capture_config)

    shared_buffer = trainers[0].buffer.shared_buffer
    for index, (name, config) in enumerate(zip(member_names, member_configs, strict=True)):
        if capture_config is None:
            member_spec = replace(spec, settings=_select_data(spec.settings, shared_buffer, index))
            write_run_config(directory.get_member(name), member_spec, config, None)
        else:
            write_run_config(directory.get_member(name), spec, config, _select_sites(capture_config, index))


def _select_sites(config: CaptureConfig, index: int) -> CaptureConfig:
    target_site = config.target_site and (config.target_site[index],)
    return replace(config, site=(config.site[index],), target_site=target_site)


def _select_data(settings: UserSettings, shared_buffer: ShuffleBuffer, index: int) -> UserSettings:
    """Return `settings` with the paths of the data of member `index`. Data that was not passed by path has none."""
    if len(shared_buffer.layout.inputs) == 1:
        return settings
    sources = [source for source in (settings.data, settings.target) if source is not None]
    if not all(map(is_path_or_path_list, sources)):
        return replace(settings, data=None, target=None)
    # The name of a dataset that was opened from a path is that path, also for a subdirectory of a multi-site cache.
    inputs, targets = split_sites(shared_buffer.get_report_dataset())
    return replace(settings, data=inputs[index].name, target=targets[index].name if targets else None)
