"""The layout of a run directory. `docs/formats.md` describes the contents of each file."""

from dataclasses import dataclass
from pathlib import Path

from sae.dashboards.html_page import REPORT_FILENAME
from sae.dashboards.jsonl_logger import METRICS_FILENAME
from sae.dashboards.wandb_logger import WANDB_ID_FILENAME
from sae.formats import checkpoint, native, set_manifest


@dataclass(frozen=True)
class RunDirectory:
    """The paths within the output directory of a run, a sweep or a set.

    That of a sweep or a set holds the resume record, the checkpoints and the cache that its runs share, and one
    subdirectory per run for the rest.
    """

    path: Path

    @property
    def record_path(self) -> Path:
        """The resume record: the settings and data that the run started with, and whether it has finished."""
        return self.path / "run.json"

    @property
    def checkpoints_path(self) -> Path:
        return self.path / checkpoint.DIRECTORY_NAME

    @property
    def cache_path(self) -> Path:
        """The activations that the run captured from a model."""
        return self.path / "cache"

    @property
    def config_path(self) -> Path:
        """The settings with every default resolved, from which the run can be repeated."""
        return self.path / "config.toml"

    @property
    def world_config_path(self) -> Path:
        """The settings of a synthetic dataset that was passed as an object."""
        return self.path / "world.toml"

    @property
    def pretrained_sae_path(self) -> Path:
        """A copy of the SAE to fine-tune, if it was passed as an object."""
        return self.path / "init.safetensors"

    @property
    def sae_path(self) -> Path:
        return self.path / native.FILE_NAME

    @property
    def before_kl_path(self) -> Path:
        """The SAE from before KL fine-tuning."""
        return self.path / "before_kl.safetensors"

    @property
    def kl_checkpoint_path(self) -> Path:
        """The state of KL fine-tuning, until the run has finished."""
        return self.path / "kl_checkpoint.safetensors"

    @property
    def metrics_log_path(self) -> Path:
        return self.path / METRICS_FILENAME

    @property
    def details_path(self) -> Path:
        """The final metrics of each latent and each ground-truth feature."""
        return self.path / "details.json"

    @property
    def report_path(self) -> Path:
        return self.path / REPORT_FILENAME

    @property
    def wandb_id_path(self) -> Path:
        return self.path / WANDB_ID_FILENAME

    @property
    def sweep_table_path(self) -> Path:
        return self.path / "sweep.json"

    @property
    def is_set(self) -> bool:
        return set_manifest.is_set_directory(self.path)

    def get_member(self, name: str) -> "RunDirectory":
        """Return the directory of the run `name` in this sweep or set."""
        return RunDirectory(self.path / name)

    def list_runs(self) -> list["RunDirectory"]:
        """Return this directory if it is a run, a set's members in order, or else the runs inside it by name."""
        if self.is_set and self.config_path.exists():
            return [self.get_member(name) for name in set_manifest.read_member_names(self.path)]
        if self.config_path.exists():
            return [self]
        config_paths = sorted(self.path.glob(f"*/{self.config_path.name}"))
        return [RunDirectory(config_path.parent) for config_path in config_paths]
