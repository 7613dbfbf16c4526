"""`sae.cache`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import nn

from sae.config.fields import StrPath, check_setting_names
from sae.config.schemas import CACHE_DTYPES, CaptureConfig
from sae.data.dataset import Activations
from sae.errors import UserError
from sae.lm.module_capture import record
from sae.lm.site_patterns import expand_site_patterns
from sae.runs.cache_runner import run_capture, write_recorded_activations
from sae.utils.command_context import command_context
from sae.utils.console import ConsoleOutput
from sae.utils.distributed import init_distributed

MODULE_SETTING_NAMES = ("inputs", "skip_first", "axis", "dtype")


@command_context("lower --context")
def cache(
    model: StrPath | nn.Module,
    site: int | str | Sequence[int | str],
    *,
    out: StrPath,
    resume: bool = False,
    distributed: bool = False,
    device: str | None = None,
    quiet: bool = False,
    **settings: Any,
) -> Activations:
    """Capture a model's activations into a cache, and open it.

    Args:
        model: A Hugging Face model id or directory, or any `nn.Module`.
        site: A block index, a module path or a TransformerLens name. A list of sites is captured in one pass.
            "all" in place of the block index selects every block.
        out: The cache directory, which must be new unless `resume` is set.
        resume: Continue an unfinished capture that has the same settings.
        distributed: Divide the work among the processes of torchrun.
        device: The device that runs the model.
        quiet: Hide progress output.
        settings: The fields of `CaptureConfig`, such as `text`, `dataset`, `tokens` and `context`. For an
            `nn.Module`, `dtype` and the arguments `inputs`, `skip_first` and `axis` of `sae.record`.
    """
    cache_directory = Path(out).expanduser().absolute()
    if isinstance(model, nn.Module):
        if resume or distributed:
            raise UserError(
                "The inputs of an nn.Module cannot be verified or divided among processes.",
                "Omit `resume` and `distributed`.",
            )
        check_setting_names(settings, MODULE_SETTING_NAMES)
        if "inputs" not in settings or device or not isinstance(site, int | str):
            raise UserError(
                "An nn.Module is recorded on its current device, at one site.",
                "Pass `inputs` and a single `site`, and omit `device`.",
            )
        dtype = settings.pop("dtype", None)
        if dtype not in (None, *CACHE_DTYPES):
            raise UserError(f"dtype is {dtype!r}.", f"Pass one of: {', '.join(CACHE_DTYPES)}.")
        batches = record(model, site, **settings)
        return write_recorded_activations(cache_directory, batches, str(site), dtype, ConsoleOutput(quiet))

    check_setting_names(settings, CaptureConfig.get_field_names())
    config = CaptureConfig.from_dict({"model": model, "site": site, **settings})
    config = expand_site_patterns(config)
    with init_distributed(distributed, device) as (distributed_context, resolved_device):
        console = ConsoleOutput(quiet, silent=not distributed_context.is_main_process)
        return run_capture(cache_directory, config, resume, distributed_context, resolved_device, console)
