import pytest

from engine import Request, RequestError
from tests.support.models import RAW, decode, extensions_of, mix_reference, prompt_ids

TOWN = "He was born in the Scottish town of Auchtermuchty, where "
HEALED = RAW | {"token_healing": True, "temperature": 0, "max_new_tokens": 8}


def reference(first, second=None, alpha=0):
    one, two = (prompt_ids(RAW | {"prompt": prompt}) for prompt in (first, second or first))
    answer = mix_reference(one[:-1], two[:-1], alpha, 8, extensions_of(one[-1]))
    text = decode(one[:-1] + answer)
    assert text.startswith(first)
    return text[len(first) :].rstrip("\ufffd")


@pytest.mark.small_model
@pytest.mark.parametrize("prompt", [TOWN, "The cat sat on the windo", "The link is http:", "日本の首都は東", "憂鬱"])
def test_greedy_healing_equals_the_reference(engine, prompt):
    answer = engine.generate(Request(prompt, **HEALED))
    assert answer.text == reference(prompt)
    assert answer.summary.completion_tokens == 8


def test_a_trailing_space_continues_with_a_word(engine):
    assert engine.generate(Request(TOWN, **HEALED)).text[0].isalpha()


def test_the_healed_token_counts(engine):
    answer = engine.generate(Request(TOWN, **HEALED | {"max_new_tokens": 1}))
    assert answer.text.isalpha()
    assert (answer.summary.completion_tokens, answer.summary.finish_reason) == (1, "length")


def test_stop_strings_can_begin_in_the_healed_token(engine):
    first, second, *_ = engine.generate(Request(TOWN, **HEALED)).text.split(" ")
    assert engine.generate(Request(TOWN, **HEALED, stop=[f"{first[-1]} {second}"])).text == first[:-1]
    assert engine.generate(Request(TOWN, **HEALED, stop=[f" {first}"])).text == ""
    # The prompt's own space stops nothing.
    assert engine.generate(Request(TOWN, **HEALED, stop=[" "])).text == first


@pytest.mark.small_model
def test_healing_combines_with_mixing(engine):
    other = "She sailed to the moon, where "
    assert engine.generate(Request(TOWN, **HEALED, mix_prompt=other)).text == reference(TOWN, other, 0.5)
    with pytest.raises(RequestError, match="token_healing: needs both prompts"):
        engine.generate(Request(TOWN, **HEALED, mix_prompt="Something else"))
