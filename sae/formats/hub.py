"""Downloads from and uploads to the Hugging Face hub.

`huggingface_hub` is imported on first use. Its exception types depend on its HTTP backend, so all are caught.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from sae.errors import UserError, summarize_error, translate_read_errors
from sae.formats import detection
from sae.formats.releases import reject_unsupported_release
from sae.formats.validation import build_unsupported_error, format_names

MAX_CONFIG_DEPTH = 2
"""How many directories above an SAE's path a reader may look for a config."""


def download_sae(hub_id: str) -> Path:
    """Download one SAE's files, from a repository that may have hundreds, and return their local path.

    The configs come first, so that an unsupported architecture is rejected before its weights are downloaded.

    Args:
        hub_id: `owner/repository`, optionally followed by the path of a directory or a weights file.
    """
    reject_unsupported_release(hub_id)
    owner, repository_name, *path_parts = hub_id.rstrip("/").split("/")
    repository = f"{owner}/{repository_name}"
    path = PurePosixPath(*path_parts)

    # A suffix does not distinguish a file from a directory, so request the files for both.
    config_directories = [path, *path.parents[:MAX_CONFIG_DEPTH]]
    config_paths = [directory / name for directory in config_directories for name in detection.CONFIG_FILE_NAMES]
    local_path = _download_files(hub_id, repository, config_paths) / path
    config_directory = local_path.parent if detection.is_per_layer_file(path.name) else local_path
    with translate_read_errors(f"Cannot read the config of {hub_id}", "Pass an SAE with a valid config."):
        detection.check_configs(config_directory)

    weights_paths = [path / name for name in detection.WEIGHTS_FILE_NAMES]
    if path.suffix.lower() not in detection.UNSUPPORTED_SUFFIXES:
        weights_paths.append(path)
    layer_patterns = [path / pattern for pattern in detection.LAYER_FILE_GLOBS]
    snapshot_directory = _download_files(hub_id, repository, config_paths + weights_paths + layer_patterns)
    has_weights_file = any((snapshot_directory / weights_path).is_file() for weights_path in weights_paths)
    if not has_weights_file and detection.find_directory_reader(snapshot_directory / path) is None:
        raise _build_missing_sae_error(hub_id, repository, path)
    return snapshot_directory / path


def upload_directory(directory: Path, repository: str, *, public: bool) -> None:
    """Create `repository` and upload `directory` to it. An existing repository is an error, never overwritten."""
    import huggingface_hub

    try:
        repository_url = huggingface_hub.create_repo(repository, private=not public, exist_ok=False)
        huggingface_hub.upload_folder(
            repo_id=repository_url.repo_id, folder_path=directory, commit_message="Add a sparse autoencoder"
        )
    except Exception as error:
        raise UserError(
            f"Cannot upload to {repository}: {summarize_error(error)}.",
            f"The files are in {directory}. Log in with `hf auth login` and pass a new repository, "
            "or add them to an existing one with `hf upload`.",
        ) from error


def _download_files(hub_id: str, repository: str, paths: Iterable[PurePosixPath]) -> Path:
    """Download those of `paths` that `repository` has, and return the local directory of its snapshot."""
    import huggingface_hub

    with _translate_download_errors(hub_id, repository):
        return Path(huggingface_hub.snapshot_download(repository, allow_patterns=sorted(map(str, paths))))


def _build_missing_sae_error(hub_id: str, repository: str, path: PurePosixPath) -> UserError:
    """Return the error for a `path` with no SAE. It names the weights files there, or suggests another path."""
    import huggingface_hub

    with _translate_download_errors(hub_id, repository):
        files = [PurePosixPath(name) for name in huggingface_hub.list_repo_files(repository)]
    sae_files = [file for file in files if detection.is_sae_file(file)]
    weights_files = [file for file in files if path in (file, file.parent) and detection.has_weights_suffix(file)]
    unsupported_files = [file for file in weights_files if file.suffix.lower() in detection.UNSUPPORTED_SUFFIXES]
    if weights_files and unsupported_files == weights_files:
        return build_unsupported_error(hub_id, f"the files {format_names([file.name for file in weights_files])}")
    if weights_files and not set(weights_files) & set(sae_files):
        return UserError(
            f"{hub_id} has the files {format_names([file.name for file in weights_files])}, "
            "which are not the layout of any supported format.",
            f"If one is an SAE from this package or OpenAI, pass its path, such as {repository}/{min(weights_files)}.",
        )

    remedy = "Pass a repository that contains SAEs."
    if sae_files:
        example = PurePosixPath(repository, detection.get_sae_location(min(sae_files)))
        remedy = f"Pass one of the repository's {len(sae_files):,} SAEs, such as {example}."
    return UserError(f"The hub has no SAE at {hub_id}.", remedy)


@contextmanager
def _translate_download_errors(hub_id: str, repository: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except GatedRepoError as error:
        raise UserError(
            f"The hub repository {repository} is gated.",
            f"Accept its terms at https://huggingface.co/{repository}, and log in with `hf auth login`.",
        ) from error
    except Exception as error:
        raise UserError(
            f"{hub_id} does not exist locally, and downloading it from the hub failed: {summarize_error(error)}.",
            "Pass a run directory, an SAE file, or owner/repository/directory. "
            "For a private repository, log in with `hf auth login`.",
        ) from error
