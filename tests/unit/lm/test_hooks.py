import torch
from torch import nn

from sae.lm.hook_points import HookPoint
from sae.lm.hooks import run_until_hook_points


def test_run_until_hook_points_preserves_value_when_model_modifies_it_in_place():
    model = nn.Sequential(nn.Identity(), nn.ReLU(inplace=True))
    hook_points = [HookPoint("1", "output"), HookPoint("0", "output")]

    after_relu, before_relu = run_until_hook_points(model, hook_points, torch.tensor([-1.0, 2.0]))

    assert before_relu.tolist() == [-1, 2]
    assert after_relu.tolist() == [0, 2]
