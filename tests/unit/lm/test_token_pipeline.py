import json
import threading

import pytest
import torch

from sae.errors import UserError
from sae.lm import sequences, token_pipeline, tokenization
from sae.lm.sequences import SequenceChunker
from tests.helpers.language_models import make_byte_tokenizer

DOCUMENTS = [f"{index:03} " * (index * 7 % 23 + 1) for index in range(60)]


@pytest.fixture
def pipeline(monkeypatch):
    """Batches of 8 sequences of 8 tokens, from groups of a few documents."""
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 64)
    monkeypatch.setattr(token_pipeline, "MIN_GROUP_LENGTH", 50)
    monkeypatch.setattr(tokenization, "MAX_TEXT_CHARACTERS", 64)
    chunker = SequenceChunker(make_byte_tokenizer(bos_token="<s>"), 8, keep_special=False)
    return token_pipeline.TokenPipeline(chunker, torch.device("cpu"))


@pytest.fixture
def tokenized_texts(monkeypatch):
    """The texts that have been passed to the tokenizer."""
    texts = []

    def record_and_tokenize(tokenizer, batch):
        texts.extend(batch)
        return tokenization.tokenize_texts(tokenizer, batch)

    monkeypatch.setattr(sequences, "tokenize_texts", record_and_tokenize)
    return texts


def to_lists(batches):
    return [(batch.token_ids.tolist(), batch.kept_mask.tolist(), batch.end_state) for batch in batches]


@pytest.mark.parametrize("max_rows", [None, 1, 500])
def test_batches_hold_the_sequences_of_the_chunker(pipeline, max_rows):
    expected = list(pipeline.chunker.iterate_sequences(DOCUMENTS, max_rows))

    batches = list(pipeline.iterate_batches(DOCUMENTS, max_rows=max_rows))

    assert all(len(batch.token_ids) == 8 for batch in batches[:-1])
    assert all(batch.row_count == batch.kept_mask.sum() for batch in batches)
    token_ids = torch.cat([batch.get_token_ids() for batch in batches])
    positions = torch.cat([batch.get_positions() for batch in batches])
    assert token_ids.tolist() == [token_id for sequence in expected for token_id in sequence.kept_token_ids]
    assert positions.tolist() == [position for sequence in expected for position in sequence.kept_positions]


@pytest.mark.parametrize("max_rows", [None, 700])
def test_iterator_resumes_exactly_after_every_batch(pipeline, max_rows):
    batches = list(pipeline.iterate_batches(DOCUMENTS, max_rows=max_rows))
    iterator = pipeline.iterate_batches(DOCUMENTS, max_rows=max_rows)

    for index, batch in enumerate(batches):
        iterator.load_state_dict(json.loads(json.dumps(batch.end_state)))
        assert to_lists(iterator) == to_lists(batches[index + 1 :])
        assert iterator.state_dict() == batches[-1].end_state


def test_resumed_iterator_does_not_tokenize_used_documents(pipeline, tokenized_texts):
    state = list(pipeline.iterate_batches(DOCUMENTS))[20].end_state
    all_texts = tokenized_texts.copy()
    tokenized_texts.clear()
    iterator = pipeline.iterate_batches(DOCUMENTS)

    iterator.load_state_dict(state)
    list(iterator)

    assert state["document_index"] > 10
    assert tokenized_texts == all_texts[state["document_index"] :]


def test_iterator_raises_error_of_background_thread(pipeline):
    with pytest.raises(UserError, match="outside this model's vocabulary"):
        list(pipeline.iterate_batches([*DOCUMENTS, [9999]]))


def test_discarded_iterator_stops_its_thread(pipeline):
    threads_before = set(threading.enumerate())
    iterator = pipeline.iterate_batches(DOCUMENTS * 100)
    next(iterator)
    [thread] = set(threading.enumerate()) - threads_before

    del iterator

    assert not thread.is_alive()
