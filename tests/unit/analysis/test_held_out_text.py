import datasets
import pytest

import sae
from sae.analysis.held_out_text import EvaluationText
from sae.config.schemas import CaptureConfig
from sae.lm.sequences import SequenceChunker
from sae.origin import SiteOrigin
from sae.utils.console import ConsoleOutput
from tests.helpers.capture import read_cache_column
from tests.helpers.factories import make_random_sae
from tests.helpers.language_models import make_byte_tokenizer

DOCUMENTS = [[token_id] * 5 for token_id in range(10, 210)]
"""Each has four rows, and is identified by its token id."""


def save_dataset(directory, **splits):
    tables = {name: datasets.Dataset.from_dict({"input_ids": documents}) for name, documents in splits.items()}
    datasets.DatasetDict(tables).save_to_disk(directory / "dataset")
    return str(directory / "dataset")


def capture_dataset(tiny_lm_directory, directory, dataset, **settings):
    return sae.cache(tiny_lm_directory / "llama", 0, dataset=dataset, out=directory / "cache", **settings)


def read_default_documents(dataset, origin, split=None):
    config = CaptureConfig(model="", site=("",), dataset=dataset, split=split, tokens=1000)
    chunker = SequenceChunker(make_byte_tokenizer(bos_token="<s>"), 128, keep_special=False)
    return list(EvaluationText(config, origin, ConsoleOutput(quiet=True)).read_documents(chunker))


@pytest.mark.parametrize("settings", [{}, {"shuffle": True, "shuffle_seed": 3}])
def test_default_text_is_complement_of_training_text(tiny_lm_directory, tmp_path, settings):
    dataset = save_dataset(tmp_path, train=DOCUMENTS)
    cache = capture_dataset(tiny_lm_directory, tmp_path, dataset, tokens=601, **settings)
    training_ids = set(read_cache_column(tmp_path / "cache", "token_ids").tolist())

    documents = read_default_documents(dataset, cache.origin_record.inputs[0])

    assert sorted(documents) == [document for document in DOCUMENTS if document[0] not in training_ids]


@pytest.mark.parametrize("training_split, expected", [("train", DOCUMENTS[1:2]), ("validation", DOCUMENTS[2:3])])
def test_default_text_is_held_out_split(tiny_lm_directory, tmp_path, training_split, expected):
    dataset = save_dataset(tmp_path, train=DOCUMENTS[:1], validation=DOCUMENTS[1:2], test=DOCUMENTS[2:3])
    origin = capture_dataset(tiny_lm_directory, tmp_path, dataset, tokens=4, split=training_split).origin_record

    assert read_default_documents(dataset, origin.inputs[0]) == expected
    assert read_default_documents(dataset, origin.inputs[0], split="train") == DOCUMENTS[:1]


def test_default_text_warns_without_record_of_training_text(tmp_path, capsys):
    documents = read_default_documents(save_dataset(tmp_path, train=DOCUMENTS), SiteOrigin())

    assert documents != DOCUMENTS
    assert "may overlap" in capsys.readouterr().err


def test_downstream_warns_when_training_read_all_text(text_run, tmp_path, capsys):
    dataset = save_dataset(tmp_path, train=DOCUMENTS[:2])
    model = make_random_sae(16, 8)
    lm_directory = text_run.sae.origin["model"]
    model.origin = sae.cache(lm_directory, 0, dataset=dataset, tokens=8, out=tmp_path / "cache").origin

    assert sae.downstream(model, dataset=dataset)["rows"] == 8
    assert "trained on all of this text" in capsys.readouterr().err
