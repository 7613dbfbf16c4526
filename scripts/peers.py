"""The training steps of other frameworks at their fastest settings, as baselines. They take normalized batches."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

InferenceFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps activations, [batch, width], to dense codes, [batch, latents], and reconstructions, [batch, width]."""


@dataclass(frozen=True, kw_only=True)
class BaselineConfig:
    arch: str
    width: int
    latent_count: int
    l0: int
    batch_size: int
    step_count: int
    device: str
    lr: float
    coefficient: float
    """The sparsity coefficient, for the architectures whose L0 is not fixed."""

    @property
    def is_cuda(self) -> bool:
        return self.device.startswith("cuda")

    @property
    def warmup_steps(self) -> int:
        return self.step_count // 20

    @property
    def dead_window_steps(self) -> int:
        """With SAELens' default of 1,000 steps, the AuxK loss would never start in a short run."""
        return min(1000, self.step_count // 10)


@dataclass(frozen=True)
class Baseline:
    model: nn.Module
    """The framework's own model, which `train_step` updates in place."""
    train_step: Callable[[Tensor], None]
    finalize: Callable[[], InferenceFunction]
    """Ends training and returns the trained SAE."""


def build_saelens_baseline(config: BaselineConfig, options: dict[str, object] | None = None) -> Baseline:
    """Return SAELens' trainer. On a GPU it uses bfloat16 and `torch.compile`.

    Args:
        options: The options of SAELens' config class, in place of those of `get_saelens_architecture`.
    """
    import sae_lens
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    class_prefix, default_options = get_saelens_architecture(config)
    options = default_options if options is None else options
    config_class = getattr(sae_lens, f"{class_prefix}TrainingSAEConfig")
    model_class = getattr(sae_lens, f"{class_prefix}TrainingSAE")
    model = model_class(config_class(config.width, config.latent_count, device=config.device, **options))
    if config.is_cuda:
        model.training_forward_pass = torch.compile(model.training_forward_pass)
    trainer_config = SAETrainerConfig(
        config.step_count * config.batch_size,
        config.batch_size,
        lr=config.lr,
        lr_end=config.lr / 100,
        lr_decay_steps=config.step_count // 5,
        device=config.device,
        autocast=config.is_cuda,
        dead_feature_window=config.dead_window_steps,
    )
    trainer = SAETrainer(trainer_config, model, iter(()))

    def train_step(x: Tensor) -> None:
        trainer.step(x)
        trainer.n_training_steps += 1

    def run_inference(x: Tensor) -> tuple[Tensor, Tensor]:
        codes = model.encode(x)
        return codes, model.decode(codes)

    return Baseline(model, train_step, finalize=lambda: run_inference)


def get_saelens_architecture(config: BaselineConfig) -> tuple[str, dict[str, object]]:
    """Return the prefix of SAELens' class names for `config.arch`, and the options of its config class."""
    l1_options = {"l1_coefficient": config.coefficient, "l1_warm_up_steps": config.warmup_steps}
    matryoshka_widths = [config.latent_count // 16, config.latent_count // 4, config.latent_count]
    jumprelu_options = {
        # The default threshold and bandwidth, 0.01 and 0.05, suit far longer runs.
        "jumprelu_init_threshold": 0.5,
        "jumprelu_bandwidth": 1.0,
        "jumprelu_ste_to_input": True,
        "jumprelu_sparsity_loss_mode": "quadratic",
        "target_l0": config.l0,
        "decoder_init_norm": 0.5,
        "l0_coefficient": config.coefficient,
        "l0_warm_up_steps": config.warmup_steps,
    }
    architectures = {
        "l1": ("Standard", l1_options),
        "topk": ("TopK", {"k": config.l0}),
        "batchtopk": ("BatchTopK", {"k": config.l0}),
        "matryoshka": ("MatryoshkaBatchTopK", {"k": config.l0, "matryoshka_widths": matryoshka_widths}),
        "jumprelu": ("JumpReLU", jumprelu_options),
        "gated": ("Gated", l1_options),
    }
    return architectures[config.arch]


def build_sparsify_baseline(config: BaselineConfig, use_signum: bool = False) -> Baseline:
    """Return the step of sparsify's trainer, which cannot itself read stored activations.

    The optimizer is Adam with sparsify's linear schedule or, with `use_signum`, its default, schedule-free Signum.
    """
    os.environ["SPARSIFY_DISABLE_TRITON"] = "0" if config.is_cuda else "1"  # sparsify reads this on import
    from schedulefree import ScheduleFreeWrapper
    from sparsify import SparseCoder, SparseCoderConfig
    from sparsify.sign_sgd import SignSGD
    from transformers import get_linear_schedule_with_warmup

    model = SparseCoder(config.width, SparseCoderConfig(num_latents=config.latent_count, k=config.l0), config.device)
    if config.is_cuda:
        torch.set_float32_matmul_precision("high")
    if use_signum:
        optimizer = ScheduleFreeWrapper(SignSGD(model.parameters(), lr=config.lr), momentum=0.95)
        optimizer.train()
        scheduler = None
    else:
        optimizer = torch.optim.Adam(model.parameters(), config.lr)
        scheduler = get_linear_schedule_with_warmup(optimizer, config.warmup_steps, config.step_count)

    def train_step(x: Tensor) -> None:
        model.set_decoder_norm_to_unit_norm()
        model(x).fvu.backward()
        model.remove_gradient_parallel_to_decoder_directions()
        optimizer.step()
        optimizer.zero_grad()
        if scheduler is not None:
            scheduler.step()

    def run_inference(x: Tensor) -> tuple[Tensor, Tensor]:
        output = model(x)
        codes = x.new_zeros(len(x), config.latent_count)
        codes.scatter_(1, output.latent_indices, output.latent_acts)
        return codes, output.sae_out

    def finalize() -> InferenceFunction:
        if use_signum:
            optimizer.eval()  # Loads the averaged weights.
        return run_inference

    return Baseline(model, train_step, finalize)


def build_pytorch_baseline(config: BaselineConfig) -> Baseline:
    """Return two linear layers with fused Adam. On a GPU they use bfloat16 and `torch.compile`."""
    encoder = nn.Linear(config.width, config.latent_count).to(config.device)
    decoder = nn.Linear(config.latent_count, config.width).to(config.device)
    optimizer = torch.optim.Adam([*encoder.parameters(), *decoder.parameters()], config.lr, fused=True)

    def run_inference(x: Tensor) -> tuple[Tensor, Tensor]:
        codes = encoder(x).relu()
        if config.arch == "topk":
            values, indices = codes.topk(config.l0, sorted=False)
            codes = torch.zeros_like(codes).scatter(1, indices, values)
        return codes, decoder(codes)

    def compute_loss(x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=config.is_cuda):
            codes, reconstruction = run_inference(x)
        loss = (reconstruction - x).square().sum()
        if config.arch != "topk":
            loss = loss + config.coefficient * codes.sum(0).float().dot(decoder.weight.norm(dim=0))
        return loss / len(x)

    loss_function = torch.compile(compute_loss) if config.is_cuda else compute_loss

    def train_step(x: Tensor) -> None:
        loss_function(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    return Baseline(nn.ModuleList([encoder, decoder]), train_step, finalize=lambda: run_inference)


BASELINE_BUILDERS: dict[str, Callable[[BaselineConfig], Baseline]] = {
    "saelens": build_saelens_baseline,
    "sparsify": build_sparsify_baseline,
    "sparsify-signum": partial(build_sparsify_baseline, use_signum=True),
    "pytorch": build_pytorch_baseline,
}
SUPPORTED_ARCHITECTURES = {
    "saelens": ("l1", "topk", "batchtopk", "matryoshka", "jumprelu", "gated"),
    "sparsify": ("topk",),
    "sparsify-signum": ("topk",),
    "pytorch": ("l1", "topk"),
}
