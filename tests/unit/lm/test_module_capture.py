import pytest
import torch
from torch import nn
from torch.testing import assert_close

import sae


class SequenceFirstModel(nn.Module):
    """Takes [batch, positions, width], and computes on [positions, batch, width]."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)

    def forward(self, x, attention_mask=None, padding_mask=None):
        return self.linear(x.transpose(0, 1)).transpose(0, 1)


def make_inputs(batch_size, position_count):
    return torch.randn(batch_size, position_count, 3, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("batch_size", [1, 2, 4])
def test_record_masks_sequence_first_value(batch_size):
    model = SequenceFirstModel()
    x = make_inputs(batch_size, 4)
    attention_mask = torch.ones(batch_size, 4, dtype=torch.bool)
    attention_mask[0, 2:] = False

    [rows] = sae.record(model, "linear", [{"x": x, "attention_mask": attention_mask}], skip_first=True)

    assert_close(rows, model(x)[:, 1:][attention_mask[:, 1:]])


def test_record_returns_rows_in_order_of_input():
    model = SequenceFirstModel()
    x = make_inputs(2, 4)

    [rows] = sae.record(model, "linear", [x])

    assert_close(rows, model(x).flatten(0, 1))


@pytest.mark.parametrize("batch_first", [False, True])
def test_record_skips_first_token_in_layout_of_torch_layer(batch_first):
    layer = nn.TransformerEncoderLayer(3, 1, 5, batch_first=batch_first).eval()
    x = make_inputs(2, 4)

    [rows] = sae.record(layer, "self_attn:input", [x if batch_first else x.transpose(0, 1)], skip_first=True)

    assert_close(rows, x[:, 1:].flatten(0, 1))


@pytest.mark.parametrize(
    "masks, message",
    [
        ({"padding_mask": torch.ones(2, 4)}, "the key 'padding_mask'"),
        ({"attention_mask": torch.full((2, 4), -torch.inf)}, "negative values"),
        ({"attention_mask": torch.ones(2, 5)}, r"has shape \(2, 5\)"),
    ],
)
def test_record_rejects_mask_that_it_cannot_apply(masks, message):
    with pytest.raises(sae.UserError, match=message):
        list(sae.record(SequenceFirstModel(), "linear", [{"x": make_inputs(2, 4), **masks}]))
