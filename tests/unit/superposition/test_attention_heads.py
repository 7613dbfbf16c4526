import copy

import pytest
import torch
from torch.testing import assert_close

from sae.superposition.attention_heads import ablate_heads, find_output_projections
from tests.helpers.attention_models import CAUSAL_LM_CONFIG_FACTORIES, make_causal_lm


@pytest.mark.parametrize("family", CAUSAL_LM_CONFIG_FACTORIES)
def test_ablate_heads_equals_zeroing_output_weights(family):
    model = make_causal_lm(CAUSAL_LM_CONFIG_FACTORIES[family]()).eval()
    tokens = torch.arange(10).view(2, 5)
    pruned_model = copy.deepcopy(model)
    weight = find_output_projections(pruned_model, family)[1].weight.data
    # GPT-2 stores its weight as [inputs, outputs], and nn.Linear as [outputs, inputs].
    weight_by_input = weight if family == "gpt2" else weight.T
    weight_by_input.chunk(4)[2].zero_()
    head_mask = torch.zeros(2, 2, 4, dtype=torch.bool)
    head_mask[0, 1, 2] = True

    with ablate_heads(find_output_projections(model, family).values(), head_mask):
        ablated_logits = model(tokens).logits

    original_logits = model(tokens).logits
    assert_close(ablated_logits[0], pruned_model(tokens).logits[0])
    assert_close(ablated_logits[1], original_logits[1])
    assert not torch.allclose(ablated_logits, original_logits)
