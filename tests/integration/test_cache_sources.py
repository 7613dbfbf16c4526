"""`sae.cache` and `sae.train` on conversations, token ids, shuffled text and revisions."""

import json
import shutil

import pytest
import torch
import transformers

import sae
from tests.helpers.capture import assert_close_in_bfloat16, read_cache_column, write_text_file
from tests.helpers.text_sources import write_jsonl


@torch.no_grad()
def compute_first_block_output(model_directory, token_ids):
    model = transformers.AutoModel.from_pretrained(model_directory).eval()
    return model(input_ids=torch.tensor([token_ids]), output_hidden_states=True).hidden_states[1][0]


def test_cache_keeps_rows_of_roles_from_whole_conversation(tiny_lm_directory, tmp_path):
    model_directory = shutil.copytree(tiny_lm_directory / "llama", tmp_path / "model")
    (model_directory / "chat_template.jinja").write_text("<s>{% for m in messages %}{{ m.content }}</s>{% endfor %}")
    messages = [{"role": "user", "content": "ab"}, {"role": "assistant", "content": "cd"}]
    text_path = write_jsonl(tmp_path / "chat.jsonl", [{"text": "ignored", "messages": messages}])
    token_ids = transformers.AutoTokenizer.from_pretrained(model_directory).encode("ab</s>cd</s>")

    cache = sae.cache(model_directory, 0, text=text_path, roles="assistant", out=tmp_path / "cache", quiet=True)

    assert_close_in_bfloat16(cache[:], compute_first_block_output(model_directory, token_ids)[4:6])
    assert cache.origin["roles"] == ["assistant"]


@pytest.mark.parametrize("token_ids, expected_prepend_bos", [([5, 6, 7], False), ([0, 6, 7], True)])
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_cache_runs_token_ids_as_given(tiny_lm_directory, tmp_path, token_ids, expected_prepend_bos, has_tokenizer):
    ignored = None if has_tokenizer else shutil.ignore_patterns("tokenizer*")
    model_directory = shutil.copytree(tiny_lm_directory / "gpt2", tmp_path / "model", ignore=ignored)
    text_path = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": token_ids}])

    cache = sae.cache(model_directory, 0, text=text_path, out=tmp_path / "cache", quiet=True)

    assert_close_in_bfloat16(cache[:], compute_first_block_output(model_directory, token_ids)[1:])
    assert cache.origin["prepend_bos"] == expected_prepend_bos


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_cache_rejects_text_for_model_without_tokenizer(tiny_lm_directory, tmp_path, family):
    ignored = shutil.ignore_patterns("tokenizer*")
    model_directory = shutil.copytree(tiny_lm_directory / family, tmp_path / "model", ignore=ignored)

    with pytest.raises(sae.UserError, match="table of token ids"):
        sae.cache(model_directory, 0, text=write_text_file(tmp_path), out=tmp_path / "cache", quiet=True)


def test_cache_loads_config_tokenizer_and_weights_of_revision(tiny_lm_directory, tmp_path, monkeypatch):
    revisions = {}
    for auto_class in (transformers.AutoConfig, transformers.AutoTokenizer, transformers.AutoModel):

        def load_local(name, auto_class=auto_class, load=auto_class.from_pretrained, **options):
            if name == "owner/model":
                revisions.setdefault(auto_class, set()).add(options.pop("revision", None))
            return load(tiny_lm_directory / "gpt2", **options)

        monkeypatch.setattr(auto_class, "from_pretrained", load_local)

    cache = sae.cache("owner/model", 0, text=write_text_file(tmp_path), revision="v2", out=tmp_path / "c", quiet=True)

    assert list(revisions.values()) == [{"v2"}] * 3
    assert cache.origin["revision"] == "v2"


def test_train_shuffles_documents_by_its_seed(tiny_lm_directory, tmp_path):
    text_path = write_jsonl(tmp_path / "text.jsonl", [{"text": letter * 30} for letter in "abcdefghijklmnopqrstuvwxyz"])
    settings = {"model": tiny_lm_directory / "gpt2", "site": 0, "text": text_path, "tokens": 300, "quiet": True}
    sae.cache(**settings, out=tmp_path / "ordered")
    sae.cache(**settings, shuffle=True, shuffle_seed=3, out=tmp_path / "shuffled")

    sae.train(**settings, seed=3, latents=16, l0=2, samples=256, report=False, out=tmp_path / "run")

    token_ids = read_cache_column(tmp_path / "run/cache", "token_ids")
    assert torch.equal(token_ids, read_cache_column(tmp_path / "shuffled", "token_ids"))
    assert not torch.equal(token_ids, read_cache_column(tmp_path / "ordered", "token_ids"))


def test_resumed_cache_without_shuffle_setting_keeps_tokens_of_release_0_5(tiny_lm_directory, tmp_path):
    text_path = write_jsonl(tmp_path / "ids.jsonl", [{"input_ids": [5, 6, 7]}])
    settings = {"model": tiny_lm_directory / "gpt2", "site": 0, "text": text_path, "out": tmp_path / "cache"}
    sae.cache(**settings, quiet=True)
    (tmp_path / "cache/shard-00000.safetensors").unlink()
    record = json.loads((tmp_path / "cache/capture.json").read_text())
    del record["facts"]["shuffle"]
    (tmp_path / "cache/capture.json").write_text(json.dumps(record))

    cache = sae.cache(**settings, resume=True, quiet=True)

    assert_close_in_bfloat16(cache[:], compute_first_block_output(settings["model"], [0, 5, 6, 7])[1:])
    assert cache.origin["prepend_bos"]
