import pytest
import torch
from torch.utils.data import DataLoader, StackDataset, TensorDataset

import sae
from sae.data.readers import open_data
from tests.helpers.activations import make_indexed_rows

ROWS = make_indexed_rows(50)
LABELS = torch.arange(50)


@pytest.mark.parametrize(
    "dataset", [TensorDataset(ROWS), TensorDataset(LABELS, ROWS), StackDataset(x=ROWS, weight=LABELS.float())]
)
def test_open_data_reads_activations_of_data_loader(dataset):
    batches = open_data(DataLoader(dataset, batch_size=16))

    assert torch.equal(torch.cat(list(batches)), ROWS)


def test_open_data_raises_when_batch_has_several_activation_arrays():
    with pytest.raises(sae.UserError, match="Batch 0 has 2 arrays"):
        next(open_data(DataLoader(TensorDataset(ROWS, ROWS), batch_size=16)))
