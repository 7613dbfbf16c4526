"""Small tables of documents, and the sources that read them."""

import json

from sae.config.schemas import CaptureConfig
from sae.lm.documents import TextSource


def format_jsonl(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def write_jsonl(path, records):
    path.write_text(format_jsonl(records), encoding="utf-8")
    return path


def read_source(legacy=False, **settings):
    """Return every document of the source that these capture settings describe."""
    return list(TextSource(CaptureConfig(model="unused", site=0, **settings), legacy))
