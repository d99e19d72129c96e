"""Each sampler, and the hard cases of a mix, on both runners."""

import re

import pytest

from tests.support import models
from tests.support.models import RAW, decode, prompt_ids
from tests.support.processes import together

pytestmark = [pytest.mark.small_model, pytest.mark.each_vllm]
COUNT = RAW | {"prompt": "one two three four five, one two three four five, one", "temperature": 0, "max_new_tokens": 4}


def greedy(fields, adjust):
    """`adjust` changes the log-probabilities that follow an answer's tokens."""
    ids, answer = prompt_ids(fields), []
    while len(answer) < fields["max_new_tokens"]:
        row = models.reference_logprobs([*ids, *answer, 0])[0][-1]
        adjust(row, answer)
        answer.append(int(row.argmax()))
    return decode(answer)


def test_going_back_from_a_banned_string_keeps_the_answers_penalties(cog):
    two, three = models.smol_tokenizer().encode(" two three")
    # With this bias, " two" would come twice if its penalty were forgotten.
    after_two = models.reference_logprobs([*prompt_ids(COUNT), two, 0])[0][-1]
    bias = float(after_two.topk(2).values[1] - after_two[two]) + 2

    def adjust(row, answer):
        row[two] += bias
        for token in set(answer):
            row[token] -= 2 + 2 * answer.count(token)
        if answer == [two]:
            row[three] = -100

    penalties = {"presence_penalty": 2, "frequency_penalty": 2, "logit_bias": {str(two): bias}}
    text = cog.predict_text(COUNT | penalties | {"banned_strings": ["REE FO", "REE TW"]})
    assert text == greedy(COUNT, adjust) and text.startswith(" two") and not text.startswith(" two two")


def test_dry(cog):
    def adjust(row, answer):
        tokens = prompt_ids(COUNT) + answer
        for index in range(3, len(tokens)):
            if tokens[index - 3 : index] == tokens[-3:]:
                row[tokens[index]] = -100

    dry = {"dry_multiplier": 100, "dry_allowed_length": 3, "dry_sequence_breakers": []}
    assert cog.predict_text(COUNT | dry) == greedy(COUNT, adjust) != " two three four five"


def test_xtc(cog):
    fields = COUNT | {"prompt": "My favourite animal is the", "max_new_tokens": 3}

    def adjust(row, _):
        top = row.topk(5).indices
        likely = top[row[top].softmax(-1) >= 0.15]
        row[likely[:-1]] = -100

    text = cog.predict_text(fields | {"xtc_probability": 1, "xtc_threshold": 0.15, "top_k": 5, "top_p": 1})
    assert text == greedy(fields, adjust) != greedy(fields, lambda *_: None)


def test_regex_choices_and_a_healed_prefix(cog):
    extras = [
        {"regex": r"\d\d"},
        {"choices": ["x", "y"], "mix_prompt": "Hi"},
        {"answer_prefix": " tw", "token_healing": True},
    ]
    digits, choice, healed = together(lambda extra: cog.predict_text(COUNT | extra), extras)
    assert re.fullmatch(r"\d\d", digits) and choice in ("x", "y") and healed == "o three four five"


def test_mixes_through_chunked_prefill_cache_hits_preemption_and_a_cancel(cog):
    """Each half ends just short of a block's end, and the cache has no block for all of them to grow into."""
    first, second = (RAW | {"prompt": word * 62} for word in (" sea", " sand"))
    mix = first | {"mix_prompt": second["prompt"], "temperature": 0, "max_new_tokens": 5}
    with cog.events("/predictions", {"input": mix | {"max_new_tokens": 30, "min_tokens": 30}}) as events:
        next(data for _, data in events if "chunk" in data)
    cases = [mix | {"mix_alpha": 0.3}, mix | {"mix_alpha": 1.4}, mix | {"mix_alpha": 0.5, "cache_salt": "other"}]
    for fields, text in zip(cases, together(cog.predict_text, cases), strict=True):
        assert text == decode(models.mix_reference(prompt_ids(first), prompt_ids(second), fields["mix_alpha"], 5))
