import pytest
import torch

from sae.config.schemas import TrainConfig
from sae.data.buffer import open_buffer
from sae.data.readers import open_data
from sae.errors import UserError
from sae.training.resolved_config import resolve_config


def resolve(**settings):
    buffer = open_buffer(open_data(torch.zeros(100, 32)), None)
    return resolve_config(TrainConfig(**settings), buffer, torch.device("cpu"))


def test_get_lr_warms_up_then_decays():
    config = resolve(samples=8192, batch=1024, lr=0.01, warmup=0.25, decay=0.5)

    rates = [config.get_lr(step) for step in range(config.total_steps)]

    assert rates == pytest.approx([0.005, 0.01, 0.01, 0.01, 0.01, 0.0075, 0.005, 0.0025])


@pytest.mark.parametrize("settings", [{}, {"coefficient": 0.5}, {"arch": "matryoshka", "auxk": 0.5}], ids=str)
def test_to_train_config_resolves_to_same_settings(settings):
    config = resolve(**settings)

    resolved_again = resolve(**vars(config.to_train_config()))

    assert resolved_again.to_dict() == config.to_dict()


@pytest.mark.parametrize("samples, expected_batch_size", [(1000, 256), (2**21, 512), (2**23, 2048), (10**9, 4096)])
def test_resolve_config_derives_batch_size_from_samples(samples, expected_batch_size):
    assert resolve(samples=samples).batch == expected_batch_size


@pytest.mark.parametrize("arch, expected_optimizer", [("l1", "rowwise"), ("topk", "rowwise"), ("pursuit", "adam")])
def test_resolve_config_derives_optimizer_from_architecture(arch, expected_optimizer):
    assert resolve(arch=arch).optimizer == expected_optimizer


@pytest.mark.parametrize("betas", [(0.9,), (0.9, 0.99, 0.999), (0.9, 1.0), (-0.1, 0.9)])
def test_train_config_rejects_invalid_betas(betas):
    with pytest.raises(UserError, match="betas"):
        TrainConfig(betas=betas)
