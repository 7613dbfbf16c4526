import datasets
import pytest
import torch
from safetensors.torch import load_file

import sae
from sae.data.readers import open_data
from tests.helpers.files import SHARED_DIRECTORY

SAELENS_CACHE = SHARED_DIRECTORY / "fixtures/cache-saelens"
ACTIVATIONS = torch.randn(10, 3, 4, generator=torch.Generator().manual_seed(0)).half()


@pytest.fixture(
    params=[datasets.Array2D((3, 4), "float16"), datasets.List(datasets.List(datasets.Value("float32")))],
    ids=["array2d", "nested_lists"],
)
def reversed_dataset(request):
    """`ACTIVATIONS` in reverse order, beside a column of integers."""
    features = datasets.Features({"acts": request.param, "ids": datasets.Value("int32")})
    dataset = datasets.Dataset.from_dict({"acts": ACTIVATIONS.numpy(), "ids": range(10)}, features)
    return dataset.select(range(9, -1, -1))


@pytest.fixture
def two_column_directory(reversed_dataset, tmp_path):
    ragged_vectors = [[1.0] * (1 + index % 2) for index in range(10)]
    reversed_dataset.add_column("ragged", ragged_vectors).save_to_disk(tmp_path)
    return tmp_path


@pytest.mark.skipif(not SAELENS_CACHE.exists(), reason="needs a cache written by SAELens")
def test_open_activations_reads_saelens_cache():
    expected = load_file(SAELENS_CACHE / "expected.safetensors")["activations"]

    assert torch.equal(sae.open_activations(SAELENS_CACHE)[:], expected)


def test_open_data_reads_dataset_column_or_directory(reversed_dataset, tmp_path):
    expected = ACTIVATIONS.flip(0).flatten(0, 1).float()
    reversed_dataset.save_to_disk(tmp_path, num_shards=3)

    for data in (reversed_dataset, reversed_dataset["acts"], tmp_path):
        assert torch.equal(open_data(data)[:], expected)


def test_open_activations_reads_selected_column(two_column_directory):
    assert len(sae.open_activations(two_column_directory, column="acts")) == 30


@pytest.mark.parametrize("column, message", [(None, "acts, ragged"), ("ragged", "differ in width")])
def test_open_activations_raises_when_column_is_ambiguous_or_ragged(two_column_directory, column, message):
    with pytest.raises(sae.UserError, match=message):
        sae.open_activations(two_column_directory, column)
