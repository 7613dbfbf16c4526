"""The toy model of superposition (Elhage et al., 2022), and its file format."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from sae.config.fields import StrPath
from sae.config.superposition import MAX_TOY_SPARSITY, TOY_VARIANTS
from sae.errors import UserError, check_format_version, summarize_error, translate_read_errors
from sae.utils.tensor_io import write_safetensors

TOY_FILE = "model.safetensors"
TOY_METRICS_FILE = "figures.json"
HEADER_KEY = "toy"
FORMAT_VERSION = 1
TENSOR_NAMES = ("W", "b", "sparsity", "importance")


@dataclass(frozen=True, eq=False)
class Toy:
    """The model `x_hat = ReLU(WᵀWx + b)`, with the distribution of its inputs.

    Each `x[i]` is zero with probability `sparsity[i]`, and otherwise uniform on [0, 1]. Construct one with `Toy.of`,
    which validates its arguments. During training, every tensor has leading dimensions that index a batch of models.
    """

    W: Tensor
    """The embedding of each feature, [dims, features]."""
    b: Tensor
    """The output bias, [features]."""
    sparsity: Tensor
    """The probability that each feature is zero, [features]."""
    importance: Tensor
    """The weight of each feature's squared error in the loss, [features]."""
    variant: str = "relu"
    """The nonlinearity: "relu" as above, "linear" for none, or "relu-hidden" for a second ReLU on `Wx`."""

    @classmethod
    def of(cls, W: Any, b: Any = 0.0, *, sparsity: Any, importance: Any = 1.0, variant: str = "relu") -> "Toy":
        """Validate and copy the arguments. `b`, `sparsity` and `importance` are each a scalar or [features]."""
        try:
            tensors = [torch.as_tensor(x).detach().to("cpu", torch.float32) for x in (W, b, sparsity, importance)]
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(
                f"The arguments of a toy model must be arrays ({summarize_error(error)}).",
                "For an SAE, pass directions.T as W.",
            ) from error
        W, *vectors = tensors
        if W.ndim != 2 or W.numel() == 0 or any(vector.shape not in ((), (1,), W.shape[1:]) for vector in vectors):
            shapes = ", ".join(f"{name} {tuple(x.shape)}" for name, x in zip(TENSOR_NAMES, tensors, strict=True))
            raise UserError(
                f"The toy model's shapes are {shapes}.",
                "Pass W as [dims, features], and each of the others as a scalar or [features].",
            )
        if not all(tensor.isfinite().all() for tensor in tensors):
            raise UserError("The toy model contains NaN or infinity.", "Pass finite values.")
        if variant not in TOY_VARIANTS:
            raise UserError(f"variant is {variant!r}.", f"It must be one of {', '.join(TOY_VARIANTS)}.")
        b, sparsity, importance = (vector.expand(W.shape[1]).clone() for vector in vectors)
        if (sparsity < 0).any() or (sparsity > MAX_TOY_SPARSITY).any() or (importance < 0).any():
            raise UserError(
                "A feature's sparsity or importance is out of range.",
                f"Pass a sparsity from 0 to {MAX_TOY_SPARSITY}, and an importance of at least 0.",
            )
        return cls(W.clone(memory_format=torch.contiguous_format), b, sparsity, importance, variant)

    @property
    def features(self) -> int:
        """The number of features."""
        return self.W.shape[-1]

    @property
    def dims(self) -> int:
        """The number of hidden dimensions."""
        return self.W.shape[-2]

    def hidden(self, x: Any) -> Tensor:
        """Map inputs, [..., rows, features], to hidden activations, [..., rows, dims]."""
        hidden = self._validate_input(x, self.features) @ self.W.mT
        return hidden.relu() if self.variant == "relu-hidden" else hidden

    def read(self, hidden: Any) -> Tensor:
        """Map hidden activations, [..., rows, dims], to reconstructed inputs, [..., rows, features]."""
        x_hat = self._validate_input(hidden, self.dims) @ self.W + self.b[..., None, :]
        return x_hat if self.variant == "linear" else x_hat.relu()

    def __call__(self, x: Any) -> Tensor:
        """Reconstruct the inputs `x`, [..., rows, features]."""
        return self.read(self.hidden(x))

    def sample(self, rows: int, seed: int = 0) -> Tensor:
        """Draw inputs, [rows, features]."""
        generator = torch.Generator().manual_seed(seed)
        return compute_sparse_inputs(torch.rand(rows, self.features, generator=generator), self.sparsity)

    def save(self, directory: StrPath) -> None:
        """Write the model to a new file in `directory`."""
        path = Path(directory).expanduser() / TOY_FILE
        if path.exists():
            raise UserError(f"{path} already exists and is never overwritten.", "Pass a new directory.")
        path.parent.mkdir(parents=True, exist_ok=True)
        tensors = {"W": self.W, "b": self.b, "sparsity": self.sparsity, "importance": self.importance}
        header = {"version": FORMAT_VERSION, "variant": self.variant}
        write_safetensors(path, tensors, {HEADER_KEY: json.dumps(header)})

    @classmethod
    def load(cls, directory: StrPath) -> "Toy":
        """Read the model that `save` or `sae toy` wrote to `directory`."""
        path = Path(directory).expanduser() / TOY_FILE
        with (
            translate_read_errors(f"Cannot load {path} as a toy model", "Pass a directory written by `sae toy`."),
            safe_open(path, "pt") as file,
        ):
            metadata = file.metadata() or {}
            if HEADER_KEY not in metadata:
                raise ValueError(f"its metadata has no {HEADER_KEY!r} header")
            header = json.loads(metadata[HEADER_KEY])
            check_format_version(path, header["version"], FORMAT_VERSION)
            tensors = {name: file.get_tensor(name) for name in TENSOR_NAMES}
            return cls.of(**tensors, variant=header["variant"])

    def _validate_input(self, array: Any, expected_width: int) -> Tensor:
        tensor = torch.as_tensor(array).to(self.W)
        if tensor.shape[-1:] != (expected_width,):
            raise UserError(f"The input has shape {tuple(tensor.shape)}.", f"Pass rows of width {expected_width}.")
        return tensor


def is_toy_directory(directory: Path) -> bool:
    """Return whether `directory` holds a toy model. A language model's weights have the same file name."""
    path = directory / TOY_FILE
    try:
        with safe_open(path, "pt") as file:
            return HEADER_KEY in (file.metadata() or {})
    except (OSError, SafetensorError):
        # A corrupt toy model is recognized by its metrics file, so that loading it reports the corruption.
        return path.exists() and (directory / TOY_METRICS_FILE).exists()


def compute_sparse_inputs(uniform: Tensor, sparsity: Tensor) -> Tensor:
    """Return `ReLU(uniform - sparsity) / (1 - sparsity)`: zero with probability `sparsity`, and otherwise uniform."""
    return (uniform - sparsity).relu_().div_(1 - sparsity)


def compute_feature_variance(firing_rate: Tensor) -> Tensor:
    """Return the variance of a feature that is uniform on [0, 1] with probability `firing_rate`, and otherwise zero."""
    return firing_rate / 3 - firing_rate**2 / 4
