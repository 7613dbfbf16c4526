"""`--baseline` takes the same steps as SAELens' trainer, from the same weights and on the same batches."""

import pytest
import torch
from torch.testing import assert_close

from sae.config.schemas import TrainConfig
from tests.helpers.training import filter_records, make_trainer

sae_lens = pytest.importorskip("sae_lens")

LATENT_COUNT = 96
BATCH_SIZE = 16
STEP_COUNT = 20
DEAD_WINDOW_STEPS = 2
LR = 0.003
WARMUP = {"coefficient_warmup": 0.25}
JUMPRELU_OPTIONS = {
    "l0_coefficient": 1.0,
    "l0_warm_up_steps": 5,
    "jumprelu_bandwidth": 1.0,
    "jumprelu_init_threshold": 1.0,
}
CASES = {
    "l1": ("Standard", WARMUP, {"l1_coefficient": 5.0, "l1_warm_up_steps": 5, "apply_b_dec_to_input": False}),
    "topk": ("TopK", {"l0": 2}, {"k": 2}),
    "batchtopk": ("BatchTopK", {"l0": 2}, {"k": 2}),
    "matryoshka": ("MatryoshkaBatchTopK", {"l0": 2}, {"k": 2, "matryoshka_widths": [6, 24, LATENT_COUNT]}),
    "jumprelu": ("JumpReLU", WARMUP, JUMPRELU_OPTIONS),
}
"""By architecture: the prefix of SAELens' class names, our settings, and SAELens' options."""


def make_saelens_trainer(trainer, class_prefix, options):
    from sae_lens.config import SAETrainerConfig
    from sae_lens.training.sae_trainer import SAETrainer

    config = getattr(sae_lens, f"{class_prefix}TrainingSAEConfig")(trainer.model.width, LATENT_COUNT, **options)
    model = getattr(sae_lens, f"{class_prefix}TrainingSAE")(config)
    with torch.no_grad():
        model.W_dec.copy_(trainer.model.w_dec * (0.5 if class_prefix == "JumpReLU" else 0.1))
        model.W_enc.copy_(model.W_dec.T)
    trainer_config = SAETrainerConfig(
        STEP_COUNT * BATCH_SIZE,
        BATCH_SIZE,
        lr=LR,
        lr_end=LR,
        lr_decay_steps=STEP_COUNT // 5,
        dead_feature_window=DEAD_WINDOW_STEPS,
    )
    return SAETrainer(trainer_config, model, iter(()))


@pytest.mark.parametrize("arch", CASES)
def test_baseline_steps_match_saelens(arch, activations):
    class_prefix, settings, saelens_options = CASES[arch]
    sizes = {"latents": LATENT_COUNT, "batch": BATCH_SIZE, "samples": STEP_COUNT * BATCH_SIZE}
    dead_after = (DEAD_WINDOW_STEPS + 1) * BATCH_SIZE
    config = TrainConfig(arch=arch, baseline=True, lr=LR, dead_after=dead_after, **sizes, **settings)
    # Noise prevents ties between the pre-activations of different rows.
    rows = activations[:2000] + 0.05 * torch.randn(2000, 32, generator=torch.Generator().manual_seed(0))
    trainer = make_trainer(rows, config)
    saelens_trainer = make_saelens_trainer(trainer, class_prefix, saelens_options)

    records = []
    expected_losses = []
    for batch in rows.split(BATCH_SIZE)[:STEP_COUNT]:
        records += filter_records(trainer.train_step(batch), "train")
        expected_losses.append(saelens_trainer.step(trainer.normalizer.normalize(batch)).loss.item())

    assert [record["loss"] for record in records] == pytest.approx(expected_losses, rel=1e-4)
    if trainer.model.HAS_FIXED_L0:
        assert records[-1]["dead_fraction"] > 0, "The AuxK loss was not exercised."
    model = trainer.model
    expected = saelens_trainer.sae
    norms = trainer.fused_step.optimizer.decoder_norms
    tolerances = {"atol": LR / 20, "rtol": 0}
    assert_close(model.w_dec * norms[:, None], expected.W_dec, **tolerances)
    assert_close(model.w_enc / norms[:, None], expected.W_enc.T, **tolerances)
    assert_close(model.b_enc / norms, expected.b_enc, **tolerances)
    assert_close(model.b_dec, expected.b_dec, **tolerances)
