"""A raw prompt that already begins with the BOS token."""

from engine.prompt.prompter import Prompter
from tests.support.models import mistral_tokenizer


def test_a_completion_that_begins_with_bos_keeps_one():
    for text in ("<s>Q: Hi", "Q: Hi"):
        assert Prompter(mistral_tokenizer()).without_second_bos(mistral_tokenizer().encode(text)).count(1) == 1
