import pytest

from sae.config.schemas import TrainConfig
from tests.helpers.training import make_trainer


@pytest.mark.parametrize("latents, l0", [(512, 4), (8192, 2), (16384, 0.5)])
def test_initialize_model_gives_target_l0_on_new_samples(activations, latents, l0):
    trainer = make_trainer(activations, TrainConfig(latents=latents, l0=l0))
    x = trainer.normalizer(next(trainer.buffer.iterate_eval_batches(4000)))

    measured_l0 = len(trainer.model.encode_sparse(x).values) / len(x)

    assert l0 / 2 < measured_l0 < 2 * l0
