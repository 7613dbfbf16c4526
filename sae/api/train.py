"""`sae.train`, `sae.sweep` and `sae.demo`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

from sae.config.fields import StrPath
from sae.config.user_settings import load_user_settings
from sae.data.readers import Data
from sae.data.synthetic.world import World
from sae.errors import UserError
from sae.runs.output_options import Callback, OutputOptions
from sae.runs.results import Run, Sweep
from sae.runs.run_directory import RunDirectory
from sae.runs.run_spec import build_run_spec, build_sweep_spec
from sae.runs.runner import execute_run, execute_set, execute_sweep
from sae.runs.set_results import SetRun
from sae.utils.command_context import command_context

DEMO_FEATURES = 256
DEMO_SAMPLES = 2**19
DEMO_SETTINGS: dict[str, Any] = {"arch": "pursuit", "robust": True}


@command_context()
def train(
    data: Data | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    resume: bool = False,
    distributed: bool = False,
    wandb: Any = None,
    tensorboard: bool = False,
    report: bool = True,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Run | SetRun:
    """Train an SAE and evaluate it on held-out rows.

    With `per_site=True` or `transcoders="per-layer"`, train one SAE per site in one pass, and return a `SetRun`.

    Args:
        data: Activations, [rows, width]: an array, a path, a `World` or an iterable of batches. Omit it and pass
            capture settings to capture activations from a model first, into `out/cache`.
        out: A new directory in which to save the run. None saves nothing.
        config: A TOML file of settings.
        resume: Continue the run in `out`. Without `data`, `model` and `config`, its saved settings are used.
        distributed: Shard the latents over the processes of torchrun.
        wandb: A wandb project, or a run from `wandb.init`, to log to.
        tensorboard: Write TensorBoard event files in `out`.
        report: Write an HTML report in `out`.
        callbacks: Functions to call with each log record. An exception in one stops the run, with a checkpoint.
        quiet: Print warnings only.
        **settings: `target`, `options`, and the fields of `TrainConfig` and `CaptureConfig`. They override `config`.

    Raises:
        UserError: If the settings or data are invalid, or training diverges. If a stream ends before an explicit
            `samples`, the error's `run` attribute holds the result so far.
    """
    directory = _get_output_directory(out)
    names_a_source = config is not None or data is not None or bool(settings.get("model"))
    if resume and not names_a_source and directory is not None and directory.config_path.exists():
        config = directory.config_path

    user_settings = load_user_settings(config, {"data": data, **settings})
    outputs = OutputOptions(
        directory=directory, resume=resume, wandb=wandb, tensorboard=tensorboard, report=report, callbacks=callbacks
    )
    spec = build_run_spec(user_settings)
    if spec.is_set:
        return execute_set(spec, outputs, distributed=distributed, quiet=quiet)
    return execute_run(spec, outputs, distributed=distributed, quiet=quiet)


@command_context()
def sweep(
    data: Data | None = None,
    out: StrPath | None = None,
    *,
    config: StrPath | None = None,
    resume: bool = False,
    distributed: bool = False,
    wandb: Any = None,
    tensorboard: bool = False,
    report: bool = True,
    callbacks: Sequence[Callback] = (),
    quiet: bool = False,
    **settings: Any,
) -> Sweep:
    """Train one SAE for every combination of the list-valued settings, all in one pass over the data.

    The arguments are those of `train`, except that `wandb` must be a project. Each run is saved in a subdirectory of
    `out`. A run that diverges appears only in the result's `table`, and does not stop the others.
    """
    user_settings = load_user_settings(config, {"data": data, **settings})
    if wandb and not isinstance(wandb, str):
        raise UserError("Each run of a sweep creates its own wandb run.", "Pass the name of a project as wandb.")
    spec = build_sweep_spec(user_settings)
    directory = _get_output_directory(out)
    outputs = OutputOptions(
        directory=directory, resume=resume, wandb=wandb, tensorboard=tensorboard, report=report, callbacks=callbacks
    )
    return execute_sweep(spec, outputs, distributed=distributed, quiet=quiet)


def demo(out: StrPath | None = None, *, quiet: bool = False, device: str | None = None) -> Run:
    """Train an SAE on a small synthetic dataset with hierarchical features, and score how many it recovers."""
    world = World(features=DEMO_FEATURES, width=96, roots=8, depth=2, min_rate=0.004, rows=2 * DEMO_SAMPLES)
    run = train(
        world, out=out, quiet=quiet, device=device, latents=DEMO_FEATURES, l0=5.5, samples=DEMO_SAMPLES, **DEMO_SETTINGS
    )
    return cast(Run, run)


def _get_output_directory(out: StrPath | None) -> RunDirectory | None:
    return None if out is None else RunDirectory(Path(out).expanduser())
