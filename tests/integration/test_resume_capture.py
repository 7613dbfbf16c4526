"""`resume=True` for captures, and for runs that capture or stream from a model."""

from dataclasses import dataclass

import pytest

import sae
from sae.data import cache
from sae.lm import token_pipeline
from sae.lm.capture import ActivationCapture
from sae.lm.sequences import SequenceChunker
from sae.runs import resume_signature, stream_setup
from tests.helpers.files import corrupt_byte
from tests.helpers.interrupts import retry_until_finished
from tests.helpers.resume_checks import RESUME_TRAIN_KWARGS, assert_runs_identical

BATCHES_PER_SHARD = 2


@dataclass
class BatchCounter:
    """Counts the batches that the model is asked to process."""

    count: int = 0
    interrupt_at: int | None = None
    error: BaseException | type[BaseException] = KeyboardInterrupt

    def pop_count(self):
        count = self.count
        self.count = 0
        return count


@pytest.fixture
def capture_settings(tiny_lm_directory, tmp_path, monkeypatch):
    """The settings of a capture of two sites, with several shards each."""
    text_path = tmp_path / "text.txt"
    text_path.write_text("".join(f"{number} is {number * number}\n" for number in range(1500)))
    monkeypatch.setattr(cache, "SHARD_BYTES", 60_000)
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 1024)
    return {"model": tiny_lm_directory / "gpt2", "site": [0, 1], "text": text_path, "quiet": True}


@pytest.fixture
def batch_counter(monkeypatch):
    counter = BatchCounter()
    original_capture_batch = ActivationCapture.capture_batch

    def count_then_capture(self, batch):
        counter.count += 1
        if counter.count == counter.interrupt_at:
            counter.interrupt_at = None
            raise counter.error
        return original_capture_batch(self, batch)

    monkeypatch.setattr(ActivationCapture, "capture_batch", count_then_capture)
    return counter


@pytest.fixture
def interrupted_cache(capture_settings, batch_counter, tmp_path, monkeypatch):
    """The directory of a capture that was interrupted in its fourth shard."""
    # The signature then covers only the start of the text, so a test can change the rest unnoticed by it.
    monkeypatch.setattr(resume_signature, "TEXT_PREFIX_BYTES", 10)
    batch_counter.interrupt_at = 4 * BATCHES_PER_SHARD
    with pytest.raises(KeyboardInterrupt):
        sae.cache(**capture_settings, out=tmp_path / "cache")
    batch_counter.pop_count()
    return tmp_path / "cache"


def test_open_activations_rejects_unfinished_cache(interrupted_cache):
    for directory in (interrupted_cache, interrupted_cache / "0"):
        with pytest.raises(sae.UserError, match="never finished"):
            sae.open_activations(directory)


def test_resumed_capture_recomputes_only_missing_shards(capture_settings, interrupted_cache, batch_counter, tmp_path):
    expected_directory = tmp_path / "expected"
    sae.cache(**capture_settings, out=expected_directory)
    total_batch_count = batch_counter.pop_count()

    (interrupted_cache / "1/shard-00002.safetensors").unlink()
    sae.cache(**capture_settings, out=interrupted_cache, resume=True)
    assert batch_counter.pop_count() == total_batch_count - 2 * BATCHES_PER_SHARD

    sae.cache(**capture_settings, out=interrupted_cache, resume=True)
    assert batch_counter.pop_count() == 0

    (interrupted_cache / "0/shard-00001.safetensors").unlink()
    sae.cache(**capture_settings, out=interrupted_cache, resume=True)
    assert batch_counter.pop_count() == BATCHES_PER_SHARD

    for expected_path in expected_directory.rglob("*.*"):
        actual_path = interrupted_cache / expected_path.relative_to(expected_directory)
        assert actual_path.read_bytes() == expected_path.read_bytes()


def test_resumed_capture_rejects_changed_setting(capture_settings, interrupted_cache):
    with pytest.raises(sae.UserError, match="context was not set, and is now 64"):
        sae.cache(**capture_settings, context=64, out=interrupted_cache, resume=True)


def test_resumed_capture_rejects_changed_weights(capture_settings, interrupted_cache, monkeypatch):
    monkeypatch.setattr(ActivationCapture, "compute_fingerprint", lambda self: "other")

    with pytest.raises(sae.UserError, match="model fingerprint"):
        sae.cache(**capture_settings, out=interrupted_cache, resume=True)


def test_resumed_capture_rejects_changed_text(capture_settings, interrupted_cache):
    for offset, expected_message in ((3000, "tokens.*shard-00001"), (0, "text was")):
        corrupt_byte(capture_settings["text"], offset)
        with pytest.raises(sae.UserError, match=expected_message):
            sae.cache(**capture_settings, out=interrupted_cache, resume=True)


def test_resumed_run_does_not_recompute_activations(capture_settings, batch_counter, tmp_path, interrupt_at_steps):
    settings = RESUME_TRAIN_KWARGS | capture_settings | {"batch": 32, "samples": 12_000, "eval_rows": 200}
    expected = sae.train(**settings, out=tmp_path / "expected")
    expected_batch_count = batch_counter.pop_count()

    interrupt_at_steps(300)
    actual, _ = retry_until_finished(sae.train, **settings, out=tmp_path / "actual", resume=True)

    assert_runs_identical(actual.folder, expected.folder)
    assert batch_counter.pop_count() == expected_batch_count


@pytest.mark.parametrize("length", [{"tokens": 12_000, "samples": 30_000}, {"samples": 12_000}])
def test_resumed_stream_recomputes_one_window_and_keeps_buffer_size(
    length, capture_settings, batch_counter, tmp_path, interrupt_at_steps, monkeypatch
):
    monkeypatch.setattr(stream_setup, "MAX_HOST_BUFFER_ROWS", 2048)
    monkeypatch.setattr(stream_setup, "MIN_BUFFER_ROWS", 1)
    settings = RESUME_TRAIN_KWARGS | capture_settings | length | {"stream": True, "report": True, "resume": True}
    expected = sae.train(**settings, out=tmp_path / "expected")
    expected_batch_count = batch_counter.pop_count()

    # The first interruption is in a forward pass of the third window, and the second follows the last step.
    batch_counter.interrupt_at = 8
    batch_counter.error = OSError("The text cannot be read.")
    with pytest.raises((OSError, sae.UserError), match="cannot be read"):
        sae.train(**settings, out=tmp_path / "actual")
    batch_counter.interrupt_at = None
    monkeypatch.setattr(stream_setup, "MAX_HOST_BUFFER_ROWS", 4096)
    interrupt_at_steps(expected.history[-1]["step"])
    actual, _ = retry_until_finished(sae.train, **settings, out=tmp_path / "actual")

    assert actual.config.buffer_rows == 2048
    assert_runs_identical(actual.folder, expected.folder)
    # Each resume computes one batch to construct the trainer, and one window of three batches.
    assert batch_counter.pop_count() <= expected_batch_count + 2 * (1 + 3)


def test_resumed_stream_does_not_tokenize_used_text(capture_settings, tmp_path, interrupt_at_steps, monkeypatch):
    document_count = 4000
    text_path = tmp_path / "documents.jsonl"
    text_path.write_text("".join(f'{{"text": "document number {index}"}}\n' for index in range(document_count)))
    monkeypatch.setattr(token_pipeline, "PREFETCH_BATCH_COUNT", 1)
    monkeypatch.setitem(token_pipeline.BATCH_TOKENS, "cpu", 4096)
    settings = RESUME_TRAIN_KWARGS | capture_settings | {"text": text_path, "context": 32, "stream": True}
    settings |= {"tokens": 70_000, "samples": 80_000, "batch": 4000, "buffer_rows": 30_000}
    interrupt_at_steps(18)
    with pytest.raises(KeyboardInterrupt):
        sae.train(**settings, out=tmp_path / "run")
    tokenized_documents = []
    chunk_documents = SequenceChunker.chunk_documents

    def record_and_chunk_documents(self, documents):
        tokenized_documents.extend(documents)
        return chunk_documents(self, documents)

    monkeypatch.setattr(SequenceChunker, "chunk_documents", record_and_chunk_documents)
    run = sae.train(out=tmp_path / "run", resume=True, quiet=True, report=False)

    assert run.history[-1]["samples"] == 80_000
    assert len(tokenized_documents) < document_count / 4
