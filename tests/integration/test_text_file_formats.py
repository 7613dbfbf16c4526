"""Caching activations from each supported text format."""

import json

import datasets
import pytest
import torch
import transformers

import sae

TEXTS = ["The first one, café.", "A second,\nof two lines."]


def write_windows_text(path, text):
    """Write `text` with a byte order mark and CRLF line endings."""
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    return path


def cache_rows(tiny_lm_directory, output_directory, **text_settings):
    return sae.cache(tiny_lm_directory / "llama", 1, out=output_directory, quiet=True, **text_settings)[:]


def test_cache_is_independent_of_text_format(tiny_lm_directory, tmp_path):
    text_paths = [write_windows_text(tmp_path / f"{index}.TXT", text) for index, text in enumerate(TEXTS)]
    expected = cache_rows(tiny_lm_directory, tmp_path / "expected", text=text_paths)
    jsonl_text = "\n\n".join(json.dumps({"text": text}) for text in TEXTS)
    csv_text = "body\n\n" + "\n".join(f'"{text}"' for text in TEXTS)
    token_ids = transformers.AutoTokenizer.from_pretrained(tiny_lm_directory / "llama")(TEXTS)["input_ids"]
    dataset = datasets.Dataset.from_dict({"body": TEXTS, "input_ids": token_ids})
    dataset.to_parquet(tmp_path / "text.Parquet")
    dataset.save_to_disk(tmp_path / "dataset")
    settings_by_format = {
        "jsonl": {"text": write_windows_text(tmp_path / "text.JSONL", jsonl_text)},
        "csv": {"text": write_windows_text(tmp_path / "text.csv", csv_text), "column": "body"},
        "parquet_text": {"text": tmp_path / "text.Parquet", "column": "body"},
        "parquet_token_ids": {"text": tmp_path / "text.Parquet"},
        "saved_dataset": {"dataset": tmp_path / "dataset", "tokens": len(expected)},
    }

    for format_name, settings in settings_by_format.items():
        actual = cache_rows(tiny_lm_directory, tmp_path / format_name, **settings)
        assert torch.equal(actual, expected), format_name


@pytest.mark.parametrize(
    "file_name, content, column, message",
    [
        ("truncated.jsonl", '{"text": "a"}\n{"text": ', None, "Line 2 of"),
        ("wrong_key.jsonl", '{"Text": "a"}', None, "one of: Text"),
        ("large_id.jsonl", '{"tokens": [5, 999]}', None, "token ids outside"),
        ("extra_field.csv", "text\na, b", None, "more fields"),
        ("quoted_ids.csv", "tokens\n[5]", None, "are a string"),
        ("corrupt.parquet", "no", None, "Cannot read"),
        ("plain.TXT", TEXTS[0], "text", "--column applies"),
    ],
)
def test_cache_raises_when_text_file_is_invalid(tiny_lm_directory, tmp_path, file_name, content, column, message):
    path = write_windows_text(tmp_path / file_name, content)

    with pytest.raises(sae.UserError, match=message):
        cache_rows(tiny_lm_directory, tmp_path / "cache", text=path, column=column)
