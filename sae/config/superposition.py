"""The settings of `sae toy`, `sae capacity` and `sae circuits`."""

from dataclasses import MISSING, dataclass

from sae.config.fields import Settings, setting
from sae.config.schemas import DEVICE_HELP, MAX_SEED
from sae.errors import UserError

TOY_VARIANTS = ("relu", "linear", "relu-hidden")
MAX_TOY_SPARSITY = 0.99999
"""Above this sparsity, float32 cannot distinguish firing rates."""
REQUIRED_TOY_SETTINGS = ("features", "dims", "sparsity")
"""The settings that `sae toy` requires unless it computes a phase diagram."""


@dataclass(frozen=True, kw_only=True)
class ToyConfig(Settings):
    """Toy models of superposition: either one model per sparsity, or a phase diagram."""

    features: int | None = setting("The number of features.", at_least=1, at_most=2**14)
    dims: int | None = setting("The number of hidden dimensions.", at_least=1, at_most=2**11)
    sparsity: tuple[float, ...] | None = setting(
        "The probability that a feature is zero. Several values train one model each.",
        at_least=0,
        below=1,
        at_most=MAX_TOY_SPARSITY,
    )
    importance: tuple[float, ...] | None = setting(
        "One ratio r, which gives feature i the importance r^i, or one value per feature. Default: all equal.",
        at_least=0,
    )
    variant: str = setting("Where the model has a ReLU. Default: relu, on the output.", "relu", choices=TOY_VARIANTS)
    phases: int | None = setting(
        "Compute a two-feature phase diagram with this many cells per side, instead of one model.",
        at_least=2,
        at_most=300,
    )
    sae: bool = setting("Also train an SAE on the hidden activations, and measure its feature recovery.", False)
    starts: int | None = setting(
        "The number of random restarts, of which the best is kept. Default: 8.", at_least=1, at_most=256
    )
    steps: int | None = setting("The number of training steps. Default: 2,000.", at_least=1)
    seed: int = setting("The seed of initialization and data. Default: 0.", 0, at_least=0, at_most=MAX_SEED)
    device: str = setting("A torch device. Default: cpu.", "cpu")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phases:
            self._check_phase_diagram_settings()
        else:
            self._check_model_settings()

    def _check_phase_diagram_settings(self) -> None:
        inapplicable = [name for name in (*REQUIRED_TOY_SETTINGS, "importance", "sae") if getattr(self, name)]
        if self.variant != "relu":
            inapplicable.append("variant")
        if inapplicable:
            raise UserError(f"--phases defines its own models, so --{inapplicable[0]} does not apply.", "Omit it.")

    def _check_model_settings(self) -> None:
        for name in REQUIRED_TOY_SETTINGS:
            if not getattr(self, name):
                raise UserError(f"--{name} is missing.", "Pass --features, --dims and --sparsity, or else --phases.")
        assert self.sparsity is not None
        if len(set(self.sparsity)) < len(self.sparsity):
            raise UserError(f"--sparsity has a repeated value: {list(self.sparsity)}.", "Pass each value once.")
        if not self.importance:
            return
        if len(self.importance) not in (1, self.features):
            raise UserError(
                f"--importance has {len(self.importance)} values.", f"Pass 1, or {self.features} (one per feature)."
            )
        if len(self.importance) == 1 and self.importance[0] > 1:
            raise UserError(
                f"A single --importance is the decay ratio between features, but it is {self.importance[0]:g}.",
                "Pass a ratio of at most 1, or one value per feature.",
            )


@dataclass(frozen=True, kw_only=True)
class CapacityConfig(Settings):
    """The parameters of the theoretical bounds on the number of features in a space."""

    width: int = setting("The dimension of the space.", MISSING, at_least=1, at_most=2**40)
    sparsity: float = setting("The probability that a feature is zero, such as 0.99.", MISSING, at_least=0, below=1)
    tolerance: float = setting("The maximum overlap of two features. Default: 0.1.", 0.1, at_least=1e-9, below=1)
    constant: float = setting("c in the lower bound exp(c × width × tolerance²). Default: 0.25.", 0.25, above=0)
    snr: float = setting("The required signal-to-interference ratio. Default: 1.", 1.0, at_least=1e-9, at_most=1e9)
    features: int | None = setting(
        "The number of features for which interference is reported. Default: the capacity.", at_least=1
    )
    magnitude: float = setting("The magnitude of an active feature. Default: 1.", 1.0, above=0)


@dataclass(frozen=True, kw_only=True)
class CircuitsConfig(Settings):
    """The induction head experiment, which runs a model on random token sequences that are repeated once."""

    model: str = setting("The name or directory of a Hugging Face causal language model.", MISSING)
    heads: int = setting("The maximum number of heads of each type to list and ablate. Default: 5.", 5, at_least=1)
    length: int = setting("The number of random tokens in each of the two copies. Default: 50.", 50, at_least=2)
    sequences: int = setting("The number of sequences. Default: 8.", 8, at_least=1)
    controls: int = setting(
        "The number of control ablations per sequence, each of equally many random heads. Default: 4.", 4, at_least=1
    )
    seed: int = setting("The seed of the tokens and the control heads. Default: 0.", 0, at_least=0, at_most=MAX_SEED)
    device: str | None = setting(DEVICE_HELP)
