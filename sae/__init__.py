"""Train sparse autoencoders on cached activations, fast.

Public names are imported on first use, so that `sae --help` does not import torch. No module directly in this package
may share a name with a public function, because importing it would shadow the function.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sae import superposition as superposition
    from sae.api.analysis import attach as attach
    from sae.api.analysis import downstream as downstream
    from sae.api.analysis import examples as examples
    from sae.api.analysis import probe as probe
    from sae.api.benchmark import bench as bench
    from sae.api.cache import cache as cache
    from sae.api.evaluate import compare as compare
    from sae.api.evaluate import evaluate as evaluate
    from sae.api.export import export as export
    from sae.api.prune import prune as prune
    from sae.api.report import report as report
    from sae.api.superposition import capacity as capacity
    from sae.api.superposition import circuits as circuits
    from sae.api.superposition import toy as toy
    from sae.api.train import demo as demo
    from sae.api.train import sweep as sweep
    from sae.api.train import train as train
    from sae.codes import Codes as Codes
    from sae.data.readers import open_activations as open_activations
    from sae.data.synthetic.world import World as World
    from sae.errors import UserError as UserError
    from sae.formats.loader import load as load
    from sae.formats.native import save as save
    from sae.kernels.selection_rules import Above as Above
    from sae.kernels.selection_rules import BatchTop as BatchTop
    from sae.kernels.selection_rules import Top as Top
    from sae.lm.module_capture import record as record
    from sae.models import SAE as SAE
    from sae.models import CrossLayerTranscoder as CrossLayerTranscoder
    from sae.models import SAESet as SAESet
    from sae.models import Terms as Terms
    from sae.runs.results import Run as Run
    from sae.runs.set_results import SetRun as SetRun

__version__ = "0.8.0"

_PUBLIC_MODULES = {
    "attach": "sae.api.analysis",
    "downstream": "sae.api.analysis",
    "examples": "sae.api.analysis",
    "probe": "sae.api.analysis",
    "bench": "sae.api.benchmark",
    "cache": "sae.api.cache",
    "compare": "sae.api.evaluate",
    "evaluate": "sae.api.evaluate",
    "export": "sae.api.export",
    "prune": "sae.api.prune",
    "report": "sae.api.report",
    "capacity": "sae.api.superposition",
    "circuits": "sae.api.superposition",
    "toy": "sae.api.superposition",
    "demo": "sae.api.train",
    "sweep": "sae.api.train",
    "train": "sae.api.train",
    "Codes": "sae.codes",
    "open_activations": "sae.data.readers",
    "World": "sae.data.synthetic.world",
    "UserError": "sae.errors",
    "load": "sae.formats.loader",
    "save": "sae.formats.native",
    "Above": "sae.kernels.selection_rules",
    "BatchTop": "sae.kernels.selection_rules",
    "Top": "sae.kernels.selection_rules",
    "record": "sae.lm.module_capture",
    "SAE": "sae.models",
    "SAESet": "sae.models",
    "CrossLayerTranscoder": "sae.models",
    "Terms": "sae.models",
    "Run": "sae.runs.results",
    "SetRun": "sae.runs.set_results",
}
"""The module that defines each public name. The imports above repeat it for type checkers."""
_PUBLIC_SUBPACKAGES = ("superposition",)

__all__ = sorted(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name in _PUBLIC_SUBPACKAGES:
        return importlib.import_module(f"sae.{name}")
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'sae' has no attribute {name!r}")
    return getattr(importlib.import_module(_PUBLIC_MODULES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, *_PUBLIC_SUBPACKAGES]
