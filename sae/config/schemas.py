"""The settings of capture, training, benchmarking and synthetic data, with their descriptions and valid ranges."""

from dataclasses import MISSING, dataclass, fields

from sae.config.fields import Settings, setting
from sae.errors import UserError

ARCH_HELP = "The architecture: l1 (the default), topk, batchtopk, matryoshka, jumprelu, gated or pursuit."
DEVICE_HELP = "A torch device. Default: the accelerator if there is one, else cpu."

ESTIMATORS = ("full", "threshold")
RESAMPLING_METHODS = ("residual", "classic", "published", "none")
LR_SCHEDULES = ("linear", "cosine", "constant")
TRANSCODER_KINDS = ("per-layer", "cross-layer")
CROSS_LAYER_DEFAULT_ARCH = "jumprelu"
OPTIMIZERS = ("rowwise", "adam")
EXPORT_FORMATS = ("saelens", "sparsify", "circuit-tracer", "sae")
MODEL_DTYPES = ("float32", "bfloat16", "float16", "auto")
"""The values of `model_dtype`. "auto" is the dtype of the checkpoint."""
ARRAY_SUFFIXES = (".npy", ".safetensors", ".pt", ".npz", ".h5", ".hdf5")
DEFAULT_CACHE_DTYPE = "bfloat16"
CACHE_DTYPES = (DEFAULT_CACHE_DTYPE, "int8")

ARCH_OPTIONS = ("auxk", "prefixes", "estimator", "bandwidth", "pursuit_rounds")
"""The fields of `TrainConfig` that only some architectures accept."""
DATA_KEYS = ("data", "target")
"""The settings that name existing activations. They belong to no dataclass, because they may be arrays or iterators."""

DEFAULT_CONTEXT_LENGTH = 128
MAX_SEED = 2**63 - 1
MAX_WORLD_ELEMENTS = 2**30


@dataclass(frozen=True, kw_only=True)
class CaptureConfig(Settings):
    """Which activations to capture from a language model. The field names are stored in capture.json and run.json."""

    model: str = setting("A Hugging Face model name or directory.", MISSING)
    site: tuple[str, ...] = setting(
        "The hook point: a block index (that block's output), a module path (h.6.mlp, or h.6.mlp:input) or a "
        "TransformerLens name (blocks.6.hook_resid_pre). Several are captured in one pass. `all` in place of the "
        "block index selects every block: all, or h.all.mlp.",
        MISSING,
    )
    target_site: tuple[str, ...] | None = setting("Hook points for a transcoder to predict, captured in the same pass.")
    text: tuple[str, ...] | None = setting(
        "UTF-8 text files, or tables (JSONL, JSON, CSV, Parquet) with a column of text, token ids or chat messages. "
        "They may be compressed (.gz, .zst)."
    )
    dataset: str | None = setting("A `datasets` name or directory to stream, instead of text files.")
    subset: str | None = setting("The dataset's configuration, if it has several.")
    split: str | None = setting("The dataset's split. Default: train.")
    column: str | None = setting(
        "The column of text, token ids or chat messages. Default: text, or else input_ids, or else messages. "
        "With --data, the column of a saved dataset that holds the activations."
    )
    tokens: int | None = setting("The number of tokens to capture. Default: all tokens of the text files.", at_least=1)
    context: int | None = setting("The sequence length, in tokens. Default: 128.", at_least=2)
    keep_special: bool = setting("Also keep position 0 and BOS, EOS, CLS and SEP tokens.", False)
    roles: tuple[str, ...] | None = setting(
        "With a column of chat messages, keep only the content of these roles. The model still reads every message."
    )
    shuffle: bool | None = setting(
        "Shuffle the documents of all files. Default: on for training, and for a --dataset of several files."
    )
    shuffle_seed: int | None = setting(
        "The seed of the document order. Default: 0, or a training run's data seed.", at_least=0, at_most=MAX_SEED
    )
    dtype: str | None = setting(
        "The dtype in which a cache stores activations. int8 halves its size. Default: bfloat16.", choices=CACHE_DTYPES
    )
    revision: str | None = setting("The branch, tag or commit of a --model on the Hub.")
    model_dtype: str | None = setting(
        "The dtype in which the model runs. Default: float32 on a CPU, and 16 bits on a GPU.", choices=MODEL_DTYPES
    )
    device_map: str | None = setting("Spread a model that exceeds one GPU over several, as in transformers: auto.")
    compile: bool | None = setting("Compile the model's blocks with torch.compile. Default: off.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.site or len(set(self.sites)) < len(self.sites):
            raise UserError(f"The sites are {list(self.sites)}.", "Pass at least one --site, and each site once.")
        if bool(self.text) == bool(self.dataset):
            raise UserError("Capture needs exactly one text source.", "Pass either --text FILE... or --dataset NAME.")
        if self.text and (self.subset or self.split):
            raise UserError("--subset and --split apply to --dataset only.", "Omit them with --text.")
        if self.dataset and not self.tokens:
            raise UserError(
                "A streamed dataset may be larger than your disk.", "Set the number of tokens to capture with --tokens."
            )

    @property
    def sites(self) -> tuple[str, ...]:
        """The input sites, followed by the target sites."""
        return self.site + (self.target_site or ())


@dataclass(frozen=True, kw_only=True)
class TrainConfig(Settings):
    """The settings of one training run. None selects a default that depends on the data or the architecture."""

    arch: str = setting(ARCH_HELP, "l1", sweepable=True)
    baseline: bool | None = setting(
        "Train the architecture as published, without this project's methods. Other settings override its choices.",
        sweepable=True,
    )
    latents: int | None = setting("The number of latents (d_sae). Default: 8 × the width.", at_least=1, sweepable=True)
    l0: float | None = setting(
        "The target mean number of active latents. Default: 40, or less for a small SAE.", above=0, sweepable=True
    )
    coefficient: float | None = setting("A fixed sparsity coefficient, instead of --l0.", at_least=0, sweepable=True)
    coefficient_warmup: float | None = setting(
        "The fraction of steps in which the sparsity coefficient rises linearly from zero. Default: 0.",
        at_least=0,
        at_most=1,
        sweepable=True,
    )
    auxk: float | None = setting(
        "The weight of the AuxK loss, typically 1/32. Not for l1 or gated. Default: 0.", at_least=0, sweepable=True
    )
    linear_auxk: bool | None = setting(
        "Use SAELens' AuxK loss, which has no ReLU and a lower weight while few latents are dead. Default: off."
    )
    prefixes: tuple[int, ...] | None = setting(
        "The nested dictionary sizes of matryoshka. Default: 1/16 and 1/4 of the latents.", at_least=1
    )
    estimator: str | None = setting(
        "Which parameters receive jumprelu's straight-through gradient. Default: full.",
        choices=ESTIMATORS,
        sweepable=True,
    )
    bandwidth: float | None = setting(
        "The bandwidth of jumprelu's straight-through estimator, in normalized units. Default: 0.7.",
        above=0,
        sweepable=True,
    )
    pursuit_rounds: int | None = setting(
        "The number of candidate selection iterations of pursuit. Default: 3.", at_least=1, at_most=16, sweepable=True
    )
    transcoders: str | None = setting(
        "Train transcoders for every block's MLP: one per layer, or one whose latents also write to all later layers. "
        "--latents and --l0 count one layer's latents. The default --arch of cross-layer is jumprelu.",
        choices=TRANSCODER_KINDS,
    )
    skip: bool = setting("Add a linear skip connection to a transcoder.", False)
    per_site: bool | None = setting("Train one SAE for each site, in OUT/<site>, instead of a crosscoder.")
    init: str | None = setting("A run directory or SAE file to fine-tune.")
    allow_mismatch: bool | None = setting("Fine-tune on activations of another model or site than those of --init.")
    samples: int | None = setting(
        "The number of training samples, counting repeats. Default: all rows, and at least 2^21. "
        "With --stream, 8 times the rows, and at least 2^18. With both --init and --kl-tokens, 0.",
        at_least=0,
    )
    batch: int | None = setting("The batch size. Default: 256 to 4,096, depending on --samples.", at_least=1)
    lr: float | None = setting(
        "The peak learning rate. Default: derived from the width and the step count.",
        above=0,
        at_most=1,
        sweepable=True,
    )
    warmup: float | None = setting(
        "The fraction of steps with linear learning rate warmup. Default: 0.02.",
        at_least=0,
        at_most=1,
        sweepable=True,
    )
    decay: float | None = setting(
        "The fraction of steps, at the end of the run, in which the learning rate decays. Default: 0.8.",
        at_least=0,
        at_most=1,
        sweepable=True,
    )
    schedule: str | None = setting(
        "The shape of the learning rate decay. constant has none. Default: linear.",
        choices=LR_SCHEDULES,
        sweepable=True,
    )
    lr_floor: float | None = setting(
        "The fraction of --lr at which the decay ends. Default: 0.", at_least=0, at_most=1, sweepable=True
    )
    resample: str | None = setting(
        "How dead latents are reinitialized. Default: residual.", choices=RESAMPLING_METHODS, sweepable=True
    )
    dead_after: int | None = setting(
        "The number of samples without firing after which a latent is dead. "
        "Default: derived from --latents, --l0 and --samples.",
        at_least=1,
        sweepable=True,
    )
    recycle: float | None = setting(
        "The fraction of latents, those of lowest utility, that each resampling event also reinitializes. "
        "Default: 0.03, but 0 for topk, matryoshka and fine-tuning.",
        at_least=0,
        at_most=0.25,
        sweepable=True,
    )
    untangle: float | None = setting(
        "The weight of the parent-child cosine penalty against feature absorption. Default: depends on --arch.",
        at_least=0,
        sweepable=True,
    )
    unmerge: bool | None = setting(
        "Separate parent latents from the child features that they have merged with. Only for pursuit. "
        "Default: on, unless --recycle is 0.",
        sweepable=True,
    )
    optimizer: str | None = setting(
        "The optimizer of the encoder and decoder matrices. rowwise keeps one second moment per latent and no "
        "momentum. Default: rowwise, but adam for pursuit.",
        choices=OPTIMIZERS,
        sweepable=True,
    )
    betas: tuple[float, ...] | None = setting(
        "The decay rates of the first and the second moment. With rowwise, the first does not apply to the encoder "
        "and decoder matrices. Default: 0.9 0.999.",
        at_least=0,
        below=1,
    )
    clip_grad: float | None = setting(
        "The maximum L2 norm of the whole gradient. Default: 0, for no clipping.", at_least=0, sweepable=True
    )
    free_norms: bool | None = setting("Train the norms of the decoder rows, instead of fixing them at 1. Default: off.")
    pre_bias: bool | None = setting("Subtract the decoder bias from the encoder's input. Default: off.")
    data_init: bool | None = setting("Initialize the latents from data rows, instead of randomly. Default: on.")
    scale_bias_lr: bool | None = setting(
        "Multiply the learning rate of encoder biases and thresholds by sqrt(width) / 2. Default: on."
    )
    scale_massive: bool | None = setting("Scale down massive dimensions in training. Default: on.")
    clip_outliers: bool | None = setting("Scale down outlier rows, such as attention sinks, in training. Default: on.")
    correct_drift: bool | None = setting(
        "Update the normalization and replay early rows if a stream's distribution changes. Default: on."
    )
    robust: bool = setting("Down-weight samples with a large reconstruction error.", False)
    unshrink: bool | None = setting("Correct the shrinkage of an l1 SAE after training. Default: on.")
    distill: int | None = setting(
        "After training a pursuit SAE, fit a one-pass encoder to its activations on this many samples. The result is "
        "a jumprelu SAE. Default: 0.",
        at_least=0,
    )
    kl_tokens: int | None = setting(
        "End by fine-tuning on this many tokens, to minimize the KL divergence of the language model's predictions "
        "with the SAE spliced in. Default: 0.",
        at_least=0,
    )
    stream: bool | None = setting(
        "Train directly from the language model, without caching activations. The model reads --tokens tokens, and "
        "their rows are reused to make --samples samples."
    )
    buffer_rows: int | None = setting(
        "With --stream, the number of rows that are kept in memory, shuffled and reused together. "
        "Default: derived from the device's memory.",
        at_least=1,
    )
    eval_rows: int | None = setting(
        "The number of rows held out for evaluation. Default: a tenth, and at most 32,768.", at_least=2
    )
    downstream_tokens: int | None = setting(
        "The number of held-out tokens on which the language model's loss is measured with the SAE spliced in. 0 "
        "skips that. Default: with --model, derived from the run's FLOPs, and at least 512. With --data, 0, unless "
        "--kl-tokens is set.",
        at_least=0,
    )
    seed: int = setting(
        "The seed of initialization, data order and resampling. Default: 0.",
        0,
        at_least=0,
        at_most=MAX_SEED,
        sweepable=True,
    )
    data_seed: int | None = setting("The seed of the data order only. Default: --seed.", at_least=0, at_most=MAX_SEED)
    checkpoint_every: float | None = setting(
        "The checkpoint interval, in seconds. Default: 300, or more if saving is slow.", above=0
    )
    device: str | None = setting(DEVICE_HELP)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.buffer_rows is not None and not self.stream:
            raise UserError("--buffer-rows applies only with --stream.", "Omit --buffer-rows.")
        if self.per_site and self.is_cross_layer:
            raise UserError("--per-site conflicts with --transcoders cross-layer.", "Pass only one of them.")
        if self.betas is not None and len(self.betas) != 2:
            raise UserError(f"betas is {list(self.betas)}.", "Pass two values, as in --betas 0.9 0.999.")
        if self.l0 is not None and self.coefficient is not None:
            raise UserError("--l0 and --coefficient both set the sparsity.", "Pass only one of them.")
        if self.l0 and self.latents and self.l0 >= self.latents:
            raise UserError(
                f"An L0 of {self.l0:g} needs more than {self.latents} latents.", "Lower --l0 or raise --latents."
            )

    @property
    def is_set(self) -> bool:
        """Whether each input site has an SAE of its own."""
        return bool(self.per_site) or self.transcoders == "per-layer"

    @property
    def is_cross_layer(self) -> bool:
        return self.transcoders == "cross-layer"


SWEEPABLE_KEYS = tuple(field.name for field in fields(TrainConfig) if field.metadata.get("sweepable"))
"""The settings for which `sae sweep` accepts lists. Their order determines the names of a sweep's run directories."""


@dataclass(frozen=True, kw_only=True)
class BenchConfig(Settings):
    """The problem size that `sae bench` times."""

    arch: str = setting(ARCH_HELP, "l1")
    batch: int = setting("The batch size. Default: 2,048.", 2048, at_least=1)
    width: int = setting("The input dimension (d_in). Default: 768.", 768, at_least=2)
    latents: int = setting("The number of latents (d_sae). Default: 12,288.", 12288, at_least=2)
    l0: int = setting("The number of active latents per sample. Default: 40.", 40, at_least=1)
    steps: int | None = setting("The number of steps to time. Default: 50, or 4,000 on a GPU.", at_least=1)
    device: str | None = setting(DEVICE_HELP)


@dataclass(frozen=True, kw_only=True)
class WorldConfig(Settings):
    """The parameters of a synthetic dataset (`sae.World`).

    The field names and their order are part of the dataset's stored fingerprint.
    """

    features: int = setting("The number of ground-truth features.", 512, at_least=1)
    width: int = setting("The dimension of a sample.", 128, at_least=2)
    rows: int = setting("The number of samples.", 2**22, at_least=1, at_most=2**34)
    seed: int = setting("The seed of the features and the samples.", 0, at_least=0, at_most=MAX_SEED)
    orthogonalise: bool = setting("Make the feature directions as close to orthogonal as the width allows.", True)
    zipf: float = setting("The exponent of the power law of firing rate against rank.", 0.5, above=0, at_most=10)
    max_rate: float = setting("The firing rate of the first feature.", 0.4, above=0, at_most=1)
    min_rate: float = setting("The firing rate of the last feature.", 5e-4, above=0, at_most=1)
    factors: int = setting("The number of hidden factors that correlate firing.", 25, at_least=0, at_most=1024)
    correlation: float = setting("The standard deviation of each feature's loading on each factor.", 0.1, at_least=0)
    roots: int = setting("The number of feature trees, in which a child fires only with its parent.", 0, at_least=0)
    branching: int = setting("The number of children of each parent.", 4, at_least=1)
    depth: int = setting("The number of levels below a root.", 3, at_least=0, at_most=64)
    exclusive: bool = setting("At most one of a parent's children fires.", True)
    scaled: bool = setting("A child's magnitude scales with its parent's.", True)
    first_magnitude: float = setting("The mean magnitude of the first feature.", 5.0, above=0)
    last_magnitude: float = setting("The mean magnitude of the last feature.", 4.0, above=0)
    spread: float = setting("Each feature's standard deviation is drawn from |N(spread, spread²)|.", 0.5, at_least=0)
    bias: float = setting("The L2 norm of an offset added to every sample.", 0.5, at_least=0)
    noise: float = setting("The standard deviation of Gaussian noise in each dimension.", 0.0, at_least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.min_rate > self.max_rate:
            raise UserError(f"min_rate is {self.min_rate:g}, above max_rate at {self.max_rate:g}.", "Swap them.")
        element_count = self.features * max(self.width, self.factors)
        if element_count > MAX_WORLD_ELEMENTS:
            raise UserError(
                f"features × max(width, factors) is {element_count:,}, above the limit of 2^30.",
                "Lower features, width or factors.",
            )
        if self.tree_feature_count > self.features:
            raise UserError(
                f"The trees hold {self.tree_feature_count:,} features, but features is {self.features:,}.",
                "Lower roots, branching or depth, or raise features.",
            )

    @property
    def tree_feature_count(self) -> int:
        """The number of features that belong to a tree."""
        return self.roots * sum(self.branching**level for level in range(self.depth + 1))
