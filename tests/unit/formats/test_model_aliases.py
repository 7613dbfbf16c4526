import pytest

from sae.formats.model_aliases import resolve_model_alias


@pytest.mark.parametrize(
    "name, expected",
    [
        ("gpt2-small", "openai-community/gpt2"),
        ("mistral-7b", "mistralai/Mistral-7B-v0.1"),
        ("tiny-stories-1L-21M", "roneneldan/TinyStories-1Layer-21M"),
        ("gemma-my-finetune", "gemma-my-finetune"),
    ],
)
def test_resolve_model_alias_changes_only_known_aliases(name, expected):
    assert resolve_model_alias(name) == expected
