import numpy as np
import pytest
import tokenizers
import transformers

from sae.lm.token_decoder import TokenDecoder, get_tokenizer_json


@pytest.fixture(scope="module")
def byte_tokenizer(tiny_lm_directory):
    """Has one token per byte."""
    return transformers.AutoTokenizer.from_pretrained(tiny_lm_directory / "gpt2")


@pytest.fixture
def decoder(byte_tokenizer):
    return TokenDecoder(get_tokenizer_json(byte_tokenizer))


@pytest.fixture
def token_ids(byte_tokenizer):
    return np.array(byte_tokenizer("a é\n🦜中")["input_ids"])


def test_decode_in_context_assigns_character_to_its_first_token(decoder, token_ids):
    strings = decoder.get_strings(decoder.decode_in_context(token_ids))

    assert strings == ["a", " ", "é", "", "\n", "🦜", "", "", "", "中", "", ""]


def test_decode_in_context_replaces_truncated_character(decoder, token_ids):
    strings = decoder.get_strings(decoder.decode_in_context(token_ids[3:7]))

    assert "".join(strings) == "\n\ufffd"


def test_decode_isolated_escapes_partial_characters(decoder, token_ids):
    assert decoder.get_strings(decoder.decode_isolated(token_ids[1:4])) == [" ", r"\xc3", r"\xa9"]


def test_decode_in_context_shows_ids_when_tokenizer_is_missing():
    decoder = TokenDecoder(None)

    assert decoder.get_strings(decoder.decode_in_context(np.array([7]))) == ["[7]"]


@pytest.mark.parametrize(
    "backend_decoder, tokens, expected",
    [
        (tokenizers.decoders.ByteLevel(), ["ĠcafÃ", "©ĠÃ", "©"], [" café", " é", ""]),
        (tokenizers.decoders.WordPiece(), ["un", "##do", "é"], [" un", "do", " é"]),
        (tokenizers.decoders.ByteFallback(), ["▁caf", "<0xC3>", "<0xA9>"], [" caf", "é", ""]),
    ],
)
def test_decode_in_context_supports_tokenizer_family(backend_decoder, tokens, expected):
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token=tokens[0]))
    tokenizer.decoder = backend_decoder
    decoder = TokenDecoder(tokenizer.to_str())

    assert decoder.get_strings(decoder.decode_in_context(np.arange(3))) == expected
