import gc
import weakref

import pytest
import torch
from torch.testing import assert_close

from sae.codes import Codes
from sae.kernels import cpu
from sae.kernels.cpu.quantized_weights import get_cached_copy, get_quantized_weight
from sae.kernels.optimizer import Adam, RowwiseRMSprop
from tests.helpers.kernels import make_factored_gradient


def take_step(optimizer):
    codes = Codes.from_fixed_k(torch.randint(70, (6, 1)), torch.rand(6, 1), 70)
    cpu.apply_factored_gradient(optimizer, make_factored_gradient(codes, torch.randn(6, 33)), 0.1, unit_norm=False)


def assert_quantizes(quantized_weight, weight):
    expected = get_quantized_weight(weight.clone())
    assert torch.equal(quantized_weight.integers, expected.integers)
    assert_close(vars(quantized_weight), vars(expected))


@pytest.fixture
def parameter():
    torch.manual_seed(0)
    return torch.nn.Parameter(torch.randn(70, 33))


def test_rowwise_update_requantizes_cached_copy_in_place(parameter):
    optimizer = RowwiseRMSprop(parameter)
    take_step(optimizer)
    cached_copy = get_quantized_weight(optimizer.weight)

    for _ in range(3):
        take_step(optimizer)

    assert get_quantized_weight(optimizer.weight) is cached_copy
    assert_quantizes(cached_copy, optimizer.weight)


@pytest.mark.parametrize("modify", [torch.nn.init.normal_, lambda parameter: take_step(Adam(parameter))])
def test_other_writes_invalidate_cached_copy(parameter, modify):
    optimizer = RowwiseRMSprop(parameter)
    take_step(optimizer)
    get_quantized_weight(optimizer.weight)

    modify(parameter)
    take_step(optimizer)

    assert_quantizes(get_quantized_weight(optimizer.weight), optimizer.weight)


def test_inference_weight_is_not_cached(parameter):
    get_quantized_weight(parameter)

    assert get_cached_copy(parameter) is None


def test_cached_copy_is_freed_with_optimizer(parameter):
    optimizer = RowwiseRMSprop(parameter)
    take_step(optimizer)
    copy_reference = weakref.ref(get_quantized_weight(optimizer.weight))

    del optimizer
    gc.collect()

    assert copy_reference() is None
