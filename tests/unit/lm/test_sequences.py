import pytest

from sae.errors import UserError
from sae.lm import tokenization
from sae.lm.chat import Conversation
from sae.lm.sequences import SequenceChunker
from tests.helpers.language_models import make_byte_tokenizer

BOS, EOS, PAD = 0, 1, 258
CHAT_TEMPLATE = "<s>{% for m in messages %}{{ m.role }}: {{ m.content.split('</think>')[-1] | trim }}</s>{% endfor %}"


@pytest.fixture(scope="module")
def tokenizer():
    return make_byte_tokenizer(
        "<s> $A", bos_token="<s>", eos_token="</s>", pad_token="<pad>", chat_template=CHAT_TEMPLATE
    )


def get_model_inputs(chunker, document):
    return [sequence.token_ids for sequence in chunker.iterate_sequences([document])]


def get_kept_text(tokenizer, chunker, document):
    return "".join(tokenizer.decode(sequence.kept_token_ids) for sequence in chunker.iterate_sequences([document]))


@pytest.mark.parametrize("text", ["abc", "<s>abc"])
def test_text_gets_one_bos(tokenizer, text):
    a, b, c = tokenizer.convert_tokens_to_ids(list("abc"))
    chunker = SequenceChunker(tokenizer, 3, keep_special=False)

    assert get_model_inputs(chunker, text) == [[BOS, a, b], [BOS, c]]
    assert chunker.tokenize_prompt(text) == [BOS, a, b, c]


@pytest.mark.parametrize(
    "token_ids, expected",
    [
        ([EOS, 5, 6, EOS], [[EOS, 5, 6, EOS]]),
        ([5, 6, 7, 8, 9, 10], [[5, 6, 7, 8], [9, 10]]),
        ([BOS, 5, 6, 7, 8], [[BOS, 5, 6, 7], [BOS, 8]]),
        ([PAD, BOS, 5, EOS, PAD], [[BOS, 5, EOS]]),
        ([PAD, PAD], []),
    ],
)
def test_token_ids_reach_model_as_given_without_padding(tokenizer, token_ids, expected):
    assert get_model_inputs(SequenceChunker(tokenizer, 4, keep_special=True), token_ids) == expected


@pytest.mark.parametrize(
    "token_ids, expected", [([0, 5, 0], [0, 5, 0]), ([5, 6, 0, 0], [5, 6]), ([0, 0, 0, 5], [0, 5]), ([0, 0], None)]
)
def test_only_a_run_of_separators_is_padding(token_ids, expected):
    tokenizer = make_byte_tokenizer(bos_token="<s>", eos_token="<s>")

    actual = get_model_inputs(SequenceChunker(tokenizer, 8, keep_special=True), token_ids)

    assert actual == ([expected] if expected else [])


def test_legacy_chunker_adds_bos_to_every_document(tokenizer):
    chunker = SequenceChunker(tokenizer, 8, keep_special=False, legacy=True)

    assert get_model_inputs(chunker, [EOS, 5, 6, EOS]) == [[BOS, 5, 6]]
    assert get_model_inputs(chunker, "<s>a")[0][:2] == [BOS, BOS]


def test_lone_surrogate_becomes_replacement_character(tokenizer):
    assert get_kept_text(tokenizer, SequenceChunker(tokenizer, 16, False), "a\ud83db") == "a\ufffdb"


def test_chunker_ignores_padding_and_truncation_of_earlier_call(tokenizer):
    chunker = SequenceChunker(tokenizer, 16, keep_special=False)
    tokenizer("a", padding="max_length", truncation=True, max_length=3)

    assert get_kept_text(tokenizer, chunker, "abcdef") == "abcdef"


def test_split_text_cuts_between_words_without_loss(monkeypatch):
    monkeypatch.setattr(tokenization, "MAX_TEXT_CHARACTERS", 8)

    assert list(tokenization.split_text("one two threefourfive")) == ["one two ", "threefou", "rfive"]
    assert list(tokenization.split_text("seven eight")) == ["seven", " eight"]


@pytest.mark.parametrize("max_characters", [8, 1000])
@pytest.mark.parametrize("roles, expected", [(["user"], "useré"), (["assistant"], "a"), (["system"], "")])
def test_roles_select_content_of_whole_conversation(tokenizer, monkeypatch, roles, expected, max_characters):
    monkeypatch.setattr(tokenization, "MAX_TEXT_CHARACTERS", max_characters)
    messages = [("user", " user\n"), ("assistant", "<think>\nhidden\n</think>\n\na"), ("user", "é")]
    conversation = Conversation([{"role": role, "content": content} for role, content in messages])
    chunker = SequenceChunker(tokenizer, 64, keep_special=False, roles=roles)
    if max_characters < 1000:
        # A part must not end inside a special token of this template, which has no other word boundaries.
        monkeypatch.setattr(tokenizer, "chat_template", CHAT_TEMPLATE.replace("</s>", " ."))

    assert get_kept_text(tokenizer, chunker, conversation) == expected
    if expected:
        expected_ids = tokenizer.apply_chat_template(conversation.messages)["input_ids"]
        assert get_model_inputs(chunker, conversation) == [expected_ids]


@pytest.mark.parametrize(
    "template, message",
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{{ messages[0].content[:2] }}", "cannot be assigned to roles"),
    ],
)
def test_chunker_rejects_unusable_chat_template(tokenizer, monkeypatch, template, message):
    monkeypatch.setattr(tokenizer, "chat_template", template)
    chunker = SequenceChunker(tokenizer, 64, keep_special=False, roles=["user"])

    with pytest.raises(UserError, match=message):
        get_model_inputs(chunker, Conversation([{"role": "user", "content": "abc"}]))
