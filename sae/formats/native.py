"""The native SAE format: one checksummed safetensors file with a JSON header. See docs/formats.md."""

from pathlib import Path
from typing import Any

from torch import Tensor

from sae.config.fields import StrPath
from sae.config.schemas import TrainConfig
from sae.errors import UserError, summarize_error
from sae.formats import set_manifest
from sae.formats.conversion import assign_state_dict
from sae.layout import Layout
from sae.models import SAE, CrossLayerTranscoder, SAESet, get_architecture, get_cross_layer_architecture
from sae.models.row_norms import ROW_NORMS
from sae.origin import Origin
from sae.utils.tensor_io import ChecksummedFile, write_checksummed_file
from sae.utils.tensors import compute_min_max

FILE_NAME = "sae.safetensors"
HEADER_KEY = "sae"
FORMAT_VERSION = 6
"""Version 6 added cross-layer transcoders and the tensor `tied_gains`."""
BASE_VERSION = 5
"""Every other SAE is still written in this version, so that release 0.5 reads it."""
FIRST_CHECKSUMMED_VERSION = 5


def save(model: SAE | SAESet, path: StrPath | None = None, *, file: StrPath | None = None) -> None:
    """Write `model` to the new file `path`, creating its parent directories. `file` is an alias of `path`.

    For a set, `path` becomes a directory with one subdirectory per member.

    Raises:
        UserError: `path` exists, or a tensor contains NaN.
    """
    given_paths = [value for value in (path, file) if value is not None]
    if len(given_paths) != 1:
        raise UserError(f"sae.save takes one destination, but path={path!r} and file={file!r}.", "Pass one of them.")
    path = Path(given_paths[0]).expanduser()
    check_new_path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(model, SAESet):
        for name, member in model.items():
            save(member, path / name / FILE_NAME)
        set_manifest.write_member_names(path, model.keys())
    else:
        write_sae(model, path)


def check_new_path(path: Path) -> None:
    """Raise UserError if `path` exists."""
    if path.exists():
        raise UserError(f"{path} already exists and is never overwritten.", "Pass a new file name.")


def write_sae(model: SAE, path: Path) -> None:
    """Write `model` atomically, replacing any file at `path`."""
    tensors = model.state_dict()
    for name, tensor in tensors.items():
        if compute_min_max(tensor).isnan().any():
            raise UserError(
                f"{path} was not written, because the SAE's {name} contains NaN.", "Save an SAE with valid weights."
            )
    write_checksummed_file(path, HEADER_KEY, build_header(model), tensors)


def read_sae(path: Path) -> SAE:
    """Read an SAE file of any released version."""
    file = ChecksummedFile(path, HEADER_KEY, FORMAT_VERSION, FIRST_CHECKSUMMED_VERSION)
    return build_sae(file.header, file.copy_tensors())


def build_header(model: SAE) -> dict[str, Any]:
    """Return everything about `model` except its tensors, as JSON values. The keys are the stored format."""
    is_cross_layer = isinstance(model, CrossLayerTranscoder)
    needs_latest_version = is_cross_layer or model.tied_gains is not None
    return {
        "version": FORMAT_VERSION if needs_latest_version else BASE_VERSION,
        **({"cross_layer": True} if is_cross_layer else {}),
        "arch": model.name,
        "options": model.options,
        "inputs": model.layout.inputs,
        "targets": model.layout.targets,
        "gains": model.gains,
        "coefficient": model.coefficient,
        "trained_l0": model.trained_l0,
        "origin": model.origin_record.to_dict(),
        "row_norm": model.row_norm,
    }


def build_sae(header: dict[str, Any], tensors: dict[str, Tensor]) -> SAE:
    """Build the SAE that `build_header` and `state_dict` described. It takes ownership of the weight matrices.

    Malformed input raises ValueError, KeyError or a PyTorch error, so call this inside `translate_read_errors`.
    """
    latent_count, encoder_width = tensors.get("w_enc", tensors["w_dec"]).shape
    header = _upgrade_header(header, encoder_width)
    layout = Layout(tuple(header["inputs"]), tuple(header["targets"]))
    sae_class = (get_cross_layer_architecture if header.get("cross_layer") else get_architecture)(header["arch"])
    if len(header["gains"]) != len(layout.sites):
        raise ValueError(f"its header has {len(header['gains'])} gains for {len(layout.sites)} sites")
    if header["row_norm"] not in (None, *ROW_NORMS):
        raise ValueError(f"its header has the unknown row_norm {header['row_norm']!r}")

    try:
        _validate_stored_shapes(sae_class, layout, latent_count, tensors)
        _validate_stored_options(sae_class, header["options"])
        model = sae_class(layout, latent_count, skip="w_skip" in tensors, **header["options"])
    except UserError as error:
        # The file is at fault, so the remedy, which names a command-line flag, does not apply.
        raise ValueError(summarize_error(error)) from error
    if sae_class.TIED and "tied_gains" in tensors:
        model.tied_gains = model.centre.clone()  # Allocates the optional buffer.
    assign_state_dict(model, tensors)
    model.gains = header["gains"]
    model.coefficient = header["coefficient"]
    model.trained_l0 = header["trained_l0"]
    model.origin_record = Origin.from_dict(header["origin"])
    model.row_norm = header["row_norm"]
    return model


def _upgrade_header(header: dict[str, Any], input_width: int) -> dict[str, Any]:
    """Return `header` with the keys that earlier versions lack."""
    if header["version"] == 1:  # Always an L1 autoencoder.
        header = header | {
            "options": {},
            "inputs": [input_width],
            "targets": [],
            "gains": [1.0],
            "coefficient": None,
            "trained_l0": None,
        }
    return {"row_norm": None} | header  # Added in version 4.


def _validate_stored_shapes(sae_class: type[SAE], layout: Layout, latents: int, tensors: dict[str, Tensor]) -> None:
    """Check the matrices against the header, so that constructing the SAE allocates no more than the file contains."""
    expected_shapes = sae_class.get_weight_shapes(layout, latents)
    shapes = {name: tensors[name].shape for name in expected_shapes if name in tensors}
    if min(latents, *layout.sites) < 1 or any(shape != expected_shapes[name] for name, shape in shapes.items()):
        description = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        raise ValueError(f"its header has width {layout}, but its weight shapes are empty or differ: {description}")


def _validate_stored_options(sae_class: type[SAE], options: dict[str, Any]) -> None:
    """Apply the range checks of `TrainConfig` to the options that determine buffer sizes at inference."""
    if sae_class.HAS_FIXED_L0:
        if options["l0"] is None:
            raise ValueError("its options have no l0")
        TrainConfig(l0=options["l0"])
    TrainConfig(pursuit_rounds=options.get("pursuit_rounds"))
