import copy

import pytest
import torch
from torch.testing import assert_close

from sae.config.schemas import TrainConfig
from sae.training.trainer import DivergenceError
from tests.helpers.training import make_trainer

BATCH_SIZE = 256
CONFIG = TrainConfig(latents=64, l0=3, samples=100 * BATCH_SIZE, batch=BATCH_SIZE, dead_after=10 * BATCH_SIZE)


def train_on_batches(trainer, batches):
    records = []
    for batch in batches:
        records += trainer.train_step(batch)
        records += trainer.resample_if_due()
    return records


def get_tensors(state):
    return {key: value for key, value in state.items() if isinstance(value, torch.Tensor)}


def test_train_step_returns_each_record_once(activations):
    trainer = make_trainer(activations, CONFIG)

    records = train_on_batches(trainer, activations.split(BATCH_SIZE)[:3])

    expected_events = [("methods", 0), ("train", 1), ("train", 2), ("train", 3)]
    assert [(record["event"], record["step"]) for record in records] == expected_events
    assert trainer.synchronize() == []


def test_train_step_raises_when_loss_is_not_finite(activations):
    trainer = make_trainer(activations, CONFIG)
    trainer.model.b_dec.data.fill_(torch.inf)

    with pytest.raises(DivergenceError, match="diverged by step 1,"):
        trainer.train_step(activations[:BATCH_SIZE])


@pytest.mark.parametrize("stop_step", [45, 96], ids=["between_resampling_events", "with_calibration_batches"])
def test_load_state_dict_resumes_bit_for_bit(activations, stop_step):
    batches = activations.split(BATCH_SIZE)[:100]
    original = make_trainer(activations, CONFIG)
    train_on_batches(original, batches[:stop_step])
    resumed = make_trainer(activations, CONFIG)

    resumed.load_state_dict(copy.deepcopy(original.state_dict()))
    for trainer in (original, resumed):
        train_on_batches(trainer, batches[stop_step:])

    assert_close(get_tensors(resumed.state_dict()), get_tensors(original.state_dict()), rtol=0, atol=0)
    assert_close(resumed.finalize().sae.state_dict(), original.finalize().sae.state_dict(), rtol=0, atol=0)


def test_state_dict_raises_when_finalized(activations):
    trainer = make_trainer(activations, CONFIG)
    trainer.finalize()

    with pytest.raises(RuntimeError, match="finalized"):
        trainer.state_dict()
