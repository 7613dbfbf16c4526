import gzip
import json

import datasets
import pyarrow
import pytest

from sae.errors import UserError
from sae.lm import shuffling, text_files
from sae.lm.chat import Conversation
from tests.helpers.capture import SAMPLE_TEXT, write_text_file
from tests.helpers.text_sources import format_jsonl, read_source, write_jsonl

TEXTS = ["One; two, café.", "Three\tfour"]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
JSONL_BYTES = format_jsonl(RECORDS).encode()
MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]


@pytest.fixture
def small_shuffle_buffer(monkeypatch):
    monkeypatch.setattr(shuffling, "BUFFER_DOCUMENT_COUNT", 4)


def write_shards(directory, shard_sizes, suffix=".jsonl"):
    """Write files whose documents are "<shard index> <document index>", and return their paths."""
    paths = []
    for shard_index, size in enumerate(shard_sizes):
        content = format_jsonl({"text": f"{shard_index} {index:03}"} for index in range(size)).encode()
        paths.append(directory / f"train-{shard_index}{suffix}")
        paths[-1].write_bytes(pyarrow.compress(content, "zstd", asbytes=True) if "zst" in suffix else content)
    return paths


def test_source_splits_long_file_without_loss(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "TEXT_CHUNK_CHARACTERS", 10)

    chunks = read_source(text=write_text_file(tmp_path))

    assert "".join(chunks) == SAMPLE_TEXT
    assert max(len(chunk) for chunk in chunks) <= 20


@pytest.mark.parametrize(
    "filename, content",
    [
        ("a.jsonl.gz", gzip.compress(JSONL_BYTES)),
        ("a.JSONL.zst", pyarrow.compress(JSONL_BYTES, "zstd", asbytes=True)),
        ("frames.jsonl.zst", b"".join(pyarrow.compress(x, "zstd", asbytes=True) for x in JSONL_BYTES.splitlines(True))),
        ("c4.json.gz", gzip.compress(JSONL_BYTES)),
        ("lines.json", JSONL_BYTES),
        ("array.json", json.dumps(RECORDS).encode()),
        ("indented.json", json.dumps(RECORDS, indent=1).encode()),
        ("texts.json", json.dumps(TEXTS).encode()),
        ("semicolons.csv", 'id;text\n0;"One; two, café."\n1;Three\tfour\n'.encode()),
        ("tabs.csv", 'id\ttext\n0\tOne; two, café.\n1\t"Three\tfour"\n'.encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.parametrize("shuffle", [False, True])
def test_source_reads_each_table_format(tmp_path, filename, content, shuffle):
    (tmp_path / filename).write_bytes(content)

    assert sorted(read_source(text=tmp_path / filename, shuffle=shuffle)) == TEXTS


@pytest.mark.parametrize(
    "filename, content, message",
    [
        ("nested.jsonl", b'{"text": "a"}\n' + b'{"a":' * 10**5, "Line 2 .* nested too deeply"),
        ("nested.json", b"[" * 10**5, "Cannot read"),
        ("truncated.jsonl.gz", gzip.compress(JSONL_BYTES)[:-12], "Cannot read"),
        ("truncated.txt.zst", pyarrow.compress(JSONL_BYTES, "zstd", asbytes=True)[:-5], "Cannot read"),
        ("words.jsonl", b'{"tokens": ["a", "b"]}', r"has the value \['a', 'b'\]"),
        ("mask.jsonl", b'{"input_ids": [5, 6], "attention_mask": [1]}', "does not match its 2 token ids"),
        ("chat.jsonl", b'{"messages": [{"speaker": "a"}]}', '"role"'),
    ],
    ids=lambda value: value if isinstance(value, str) and "." in value else "",
)
def test_source_rejects_invalid_file(tmp_path, filename, content, message):
    (tmp_path / filename).write_bytes(content)

    with pytest.raises(UserError, match=message):
        read_source(text=tmp_path / filename)


def test_source_removes_token_ids_outside_attention_mask(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"input_ids": [9, 5, 6, 9], "attention_mask": [0, 1, 1, 0]}])

    assert read_source(text=path) == [[5, 6]]


def test_legacy_source_reads_json_file_as_plain_text(tmp_path):
    path = write_jsonl(tmp_path / "a.json", RECORDS)

    assert read_source(text=path, legacy=True) == [format_jsonl(RECORDS)]
    with pytest.raises(UserError, match="without the setting shuffle"):
        read_source(text=path, legacy=True, shuffle=True)


def test_source_reads_sharegpt_and_content_parts_as_messages(tmp_path):
    messages = [{"from": "human", "value": "a"}, {"role": "assistant", "content": [{"type": "text", "text": "b"}]}]
    path = write_jsonl(tmp_path / "a.jsonl", [{"conversations": messages}])

    assert read_source(text=path) == [Conversation(MESSAGES)]


@pytest.mark.parametrize(
    "record, message",
    [({"text": "a"}, "only to a column of chat"), ({"messages": MESSAGES}, "Unknown role 'asistant'")],
)
def test_source_rejects_invalid_roles(tmp_path, record, message):
    with pytest.raises(UserError, match=message):
        read_source(text=write_jsonl(tmp_path / "a.jsonl", [record]), roles="asistant")


def test_shuffled_source_is_a_seeded_permutation(tmp_path, monkeypatch):
    monkeypatch.setattr(text_files, "MIN_BLOCK_BYTES", 7)  # Shorter than a line.
    paths = write_shards(tmp_path, [30, 20])

    shuffled = read_source(text=paths, shuffle=True)

    assert sorted(shuffled) == read_source(text=paths)
    assert shuffled == read_source(text=paths, shuffle=True)
    assert shuffled != read_source(text=paths, shuffle=True, shuffle_seed=1)


@pytest.mark.parametrize("block_bytes", [5, 16, 64])
def test_shuffled_plain_text_has_every_character_once(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(text_files, "MIN_BLOCK_BYTES", block_bytes)
    text = "é🦜x" * 20 + "a\nb\nc" * 9
    path = tmp_path / "a.txt"
    path.write_text(text, encoding="utf-8-sig")

    blocks = text_files.TextFile(path, None).read_documents(seed=0)

    assert sorted("".join(blocks)) == sorted(text)


def test_shuffled_source_starts_from_all_of_one_file(tmp_path, monkeypatch, small_shuffle_buffer):
    monkeypatch.setattr(text_files, "MIN_BLOCK_BYTES", 32)

    head = read_source(text=write_shards(tmp_path, [1000]), shuffle=True)[:100]

    assert {document[2] for document in head} == set("0123456789")


def test_shuffled_source_reads_files_in_proportion_to_size(tmp_path, small_shuffle_buffer):
    head = read_source(text=write_shards(tmp_path, [900, 100]), shuffle=True)[:200]

    assert sum(document.startswith("1") for document in head) == pytest.approx(20, abs=3)


def test_dataset_of_several_files_is_shuffled_by_default(tmp_path, small_shuffle_buffer):
    write_shards(tmp_path, [30] * 4, ".jsonl.zst")

    shuffled = read_source(dataset=tmp_path, tokens=10)

    assert {document[0] for document in shuffled[:16]} == set("0123")
    assert sorted(shuffled) == read_source(dataset=tmp_path, tokens=10, shuffle=False)


@pytest.mark.parametrize("shuffle", [False, True])
def test_saved_dataset_in_torch_format_gives_token_ids(tmp_path, shuffle):
    rows = [[index, index + 1] for index in range(50)]
    datasets.Dataset.from_dict({"input_ids": rows}).with_format("torch", columns=["input_ids"]).save_to_disk(tmp_path)

    documents = read_source(dataset=tmp_path, tokens=10, shuffle=shuffle)

    assert sorted(documents) == rows
    assert (documents != rows) == shuffle


@pytest.mark.parametrize("is_dictionary", [False, True])
@pytest.mark.parametrize("setting", ["split", "subset"])
def test_saved_dataset_rejects_missing_split_or_subset(tmp_path, is_dictionary, setting):
    dataset = datasets.Dataset.from_list(RECORDS)
    (datasets.DatasetDict(train=dataset) if is_dictionary else dataset).save_to_disk(tmp_path)

    assert read_source(dataset=tmp_path, tokens=10, split="train") == TEXTS
    with pytest.raises(UserError, match=f"has no {setting} 'test'"):
        read_source(dataset=tmp_path, tokens=10, **{setting: "test"})
