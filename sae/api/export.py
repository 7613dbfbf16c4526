"""`sae.export`."""

import os
from dataclasses import replace
from pathlib import Path

from sae.analysis.export_preparation import prepare_circuit_tracer_export, prepare_export
from sae.config.fields import StrPath
from sae.config.paths import resolve_paths
from sae.config.schemas import EXPORT_FORMATS, TrainConfig
from sae.config.toml_io import read_run_config
from sae.dashboards.diagnostics import get_last_record
from sae.dashboards.jsonl_logger import read_metrics_log
from sae.errors import UserError
from sae.formats import native, set_manifest
from sae.formats.exporter import write_circuit_tracer_export, write_export
from sae.formats.hub import upload_directory
from sae.formats.loader import load
from sae.formats.model_card import CardDetails
from sae.models import SAE, SAESet
from sae.runs.results import Run
from sae.runs.run_directory import RunDirectory
from sae.runs.set_results import SetRun
from sae.utils.command_context import command_context
from sae.utils.console import ConsoleOutput
from sae.utils.filesystem import stage_output_directory
from sae.utils.json_io import JsonDict


@command_context()
def export(
    model: SAE | SAESet | Run | SetRun | StrPath,
    format: str,
    out: StrPath,
    *,
    lm: StrPath | None = None,
    upload: str | None = None,
    public: bool = False,
) -> Path:
    """Write an SAE in another framework's format, with a model card, and return the output directory.

    For "saelens" and "sparsify", an SAE whose training skipped position 0 gets one more latent (two without BOS),
    which reconstructs that position. Fitting it runs the language model on a few thousand tokens.

    Args:
        model: An SAE, a run, or anything that `sae.load` accepts. A run's settings and metrics go into the model card.
        format: "saelens", "sparsify", "sae", or "circuit-tracer", which takes the transcoders of a whole model.
            The other formats write each member of a set to its own subdirectory.
        out: The output directory, which must be new or empty.
        lm: The language model's hub id or directory, if it is no longer where the SAE records it.
        upload: A new `owner/repository` on the Hugging Face hub to upload the directory to.
        public: Whether that repository is public.
    """
    if format not in EXPORT_FORMATS:
        raise UserError(f"Unknown export format {format!r}.", f"Pass one of: {', '.join(EXPORT_FORMATS)}.")
    if public and not upload:
        raise UserError("--public applies only to an upload.", "Pass --upload OWNER/REPOSITORY, or omit --public.")
    sae, details = _resolve_sae_and_run_details(model)
    output_directory = Path(out).expanduser()
    lm_name = resolve_paths({"model": lm}, Path())["model"]
    details = replace(details, repository=upload)
    console = ConsoleOutput(quiet=False)
    with stage_output_directory(output_directory) as staging_directory:
        if format == "circuit-tracer":
            sae, notes = prepare_circuit_tracer_export(sae, lm_name, console)
            write_circuit_tracer_export(sae, staging_directory, replace(details, notes=notes))
        elif isinstance(sae, SAESet):
            for name, member in sae.items():
                member, notes = prepare_export(member, format, lm_name, console)
                member_details = replace(_get_member_details(model, name), notes=notes)
                (staging_directory / name).mkdir()
                write_export(member, format, staging_directory / name, member_details)
            set_manifest.write_member_names(staging_directory, sae.keys())
        else:
            sae, notes = prepare_export(sae, format, lm_name, console)
            write_export(sae, format, staging_directory, replace(details, notes=notes))
    if upload:
        upload_directory(output_directory, upload, public=public)
    return output_directory


def _resolve_sae_and_run_details(model: SAE | SAESet | Run | SetRun | StrPath) -> tuple[SAE | SAESet, CardDetails]:
    """Return the SAE and, if it comes with its run, that run's settings and final held-out metrics."""
    if isinstance(model, SAE | SAESet):
        return model, CardDetails()
    if isinstance(model, Run):
        return model.sae, _build_card_details(model.config, model.metrics, model.history)
    if isinstance(model, SetRun):
        # All members have the same methods.
        first_run = next(iter(model.runs.values()))
        return model.sae, _build_card_details(model.config, model.metrics, first_run.history)
    return load(model), _read_run_details(Path(model).expanduser())


def _get_member_details(model: SAE | SAESet | Run | SetRun | StrPath, name: str) -> CardDetails:
    """Return the settings and metrics of the member `name`, if the set `model` comes with its run."""
    if isinstance(model, SetRun):
        run = model.runs[name]
        return _build_card_details(run.config, run.metrics, run.history)
    if isinstance(model, str | os.PathLike):
        return _read_run_details(Path(model).expanduser() / name)
    return CardDetails()


def _read_run_details(path: Path) -> CardDetails:
    directory = RunDirectory(path.parent if path.name == native.FILE_NAME else path)
    if not directory.config_path.is_file():
        return CardDetails()
    config = TrainConfig.from_dict(read_run_config(directory.config_path))
    metrics = get_last_record(read_metrics_log(directory.path), "eval")
    # The log of a set has only its "eval" record, and all members have the same methods.
    first_run_directory = next(iter(directory.list_runs()), directory)
    return _build_card_details(config, metrics, read_metrics_log(first_run_directory.path))


def _build_card_details(config: TrainConfig, metrics: JsonDict, history: list[JsonDict]) -> CardDetails:
    return CardDetails(config=config, metrics=metrics, methods=get_last_record(history, "methods").get("methods"))
