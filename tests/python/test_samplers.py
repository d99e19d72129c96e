"""Banned strings, DRY, XTC, grammars and answer prefixes on the real model. tests/runners has each on both runners."""

import json
import re

import jsonschema
import pytest

from engine import Request, RequestError
from tests.support import models
from tests.support.models import CHAT, RAW, decode, prompt_ids

pytestmark = pytest.mark.small_model
COUNT = RAW | {
    "prompt": "one two three four five, one two three four five, one",
    "temperature": 0,
    "max_new_tokens": 10,
}
MIXES = pytest.mark.parametrize("mix", [False, True], ids=["plain", "mix"])


def ask(engine, fields, mix=False, **more):
    """With `mix`, the second prompt has no weight."""
    return engine.generate(Request(**fields | more | ({"mix_prompt": "Sing.", "mix_alpha": 0} if mix else {})))


@MIXES
@pytest.mark.parametrize("banned", ["THREE four", "ree fo", "three"])
def test_a_ban_gives_the_likeliest_other_token_and_counts_what_was_delivered(engine, banned, mix):
    assert ask(engine, COUNT).text.startswith(" two three four")
    answer = ask(engine, COUNT, mix, banned_strings=[banned], logprobs=0, return_token_ids=True)
    ids, tokens = prompt_ids(COUNT), list(answer.token_ids)
    rows, own = models.reference_logprobs(ids + tokens)
    likeliest = (token for token in rows[len(ids)].argsort(descending=True).tolist() if "three" not in decode([token]))
    assert tokens[:2] == [*models.generate(ids, 1), next(likeliest)]
    assert banned.lower() not in answer.text.lower() and answer.text == decode(tokens)
    assert answer.summary.completion_tokens == len(tokens) == 10
    assert [entry.logprob for entry in answer.logprobs] == pytest.approx(own[-10:].tolist(), abs=1e-3)


def test_a_ban_that_never_comes_changes_nothing(engine):
    sampled = COUNT | {"temperature": 1, "seed": 3}
    assert ask(engine, sampled, banned_strings=["two three zebra"]).text == ask(engine, sampled).text


def test_a_seed_repeats_an_answer_that_backtracked(engine):
    banned = {"banned_strings": ["e t", "s a", "e a"], "temperature": 1, "seed": 1}
    assert ask(engine, COUNT | banned).text == ask(engine, COUNT | banned).text


@pytest.mark.parametrize("banned", [list("abcdefghijklmnopqrstuvwxyz0123456789"), [f"e {c}" for c in "abcfhilmopstw"]])
def test_it_ends_when_every_likely_continuation_is_banned(engine, banned):
    answer = ask(engine, CHAT, banned_strings=banned, min_tokens=12)
    assert answer.summary.completion_tokens == 12
    assert not [string for string in banned if string in answer.text.lower()]


@MIXES
def test_a_ban_inside_a_grammar(engine, mix):
    fields = COUNT | {"regex": " two three (four|nine)", "banned_strings": ["three four"], "max_new_tokens": 20}
    assert ask(engine, fields, mix).text == " two three nine"
    assert ask(engine, CHAT, mix, choices=["red", "a zebra"], banned_strings=["RED"]).text == "a zebra"


def test_a_ban_at_the_healed_token(engine):
    fields = COUNT | {"prompt": COUNT["prompt"] + " two th", "token_healing": True}
    assert ask(engine, fields).text.startswith("ree four")
    for banned in ("three", "three four"):
        assert banned not in "th" + ask(engine, fields, banned_strings=[banned]).text
    assert "th" not in ask(engine, fields, banned_strings=["th"]).text


@MIXES
def test_dry_ends_a_loop_unless_breakers_cut_it(engine, mix):
    loop = COUNT | {"prompt": "no: " * 12 + "no", "dry_multiplier": 0.8}
    assert ask(engine, loop, mix).text == ": no" * 5
    assert ask(engine, loop, mix, dry_sequence_breakers=[]).text.count("no") < 3


def test_xtc_with_a_seed_repeats_in_any_batch(engine):
    fields = RAW | {"prompt": "Once upon a time", "max_new_tokens": 16, "seed": 5, "xtc_threshold": 0.05}
    alone = ask(engine, fields, xtc_probability=0.5).text
    streams = [engine.stream(Request(**fields, xtc_probability=chance)) for chance in (1, 0.5, 1e-9, 0)]
    always, again, hardly, never = ("".join(chunk.text for chunk in stream) for stream in streams)
    assert again == alone and hardly == never and len({always, alone, never}) == 3


@MIXES
@pytest.mark.parametrize("pattern", [r"\d{3}-[A-Z]{2}", r"^(yes|no)!$", r"(?i)é🦩[a-c]/\."])
def test_regex(engine, pattern, mix):
    answer = ask(engine, CHAT, mix, regex=pattern, max_new_tokens=20)
    assert re.fullmatch(pattern, answer.text) and answer.summary.finish_reason == "stop"


@pytest.mark.parametrize("choices", [["Paris", "Oslo"], ['a"b\\|.*\n', "🦩 Köln"], ["🦩"], ["a", "ab"]])
def test_choices(engine, choices):
    assert ask(engine, CHAT, choices=choices, temperature=1, max_new_tokens=20).text in choices


def test_a_mix_with_a_schema_and_with_a_tool(engine):
    """All of the weight is on the second prompt."""
    second = {"prompt": "What is the weather in Oslo?", "temperature": 0, "max_new_tokens": 40}
    mix = second | {"prompt": "What is the weather in Paris?", "mix_prompt": second["prompt"], "mix_alpha": 1}
    person = ask(engine, mix, response_format=models.PERSON_FORMAT).text
    jsonschema.validate(json.loads(person), models.PERSON)
    assert person == ask(engine, second, response_format=models.PERSON_FORMAT).text
    (call,) = ask(engine, mix, tools=[models.WEATHER], tool_choice="weather").tool_calls
    assert json.loads(call.function.arguments) == {"city": "Oslo"}


def test_the_answer_goes_on_from_its_prefix(engine):
    ids = prompt_ids(CHAT) + models.smol_tokenizer().encode("My favourites are")
    answer = ask(engine, CHAT, answer_prefix="My favourites are")
    assert (answer.text, answer.summary.prompt_tokens) == (decode(models.generate(ids, 12)), len(ids))


def test_a_prefix_is_healed(engine):
    fields = CHAT | {"prompt": "What is the capital of France?", "answer_prefix": "The capital of Fr"}
    *kept, last = prompt_ids(fields) + models.smol_tokenizer().encode(fields["answer_prefix"])
    healed = decode(models.mix_reference(kept, kept, 0, 12, models.extensions_of(last)))
    assert " Fr" + ask(engine, fields, token_healing=True).text == healed
    assert healed.startswith(" France")


def test_a_grammar_completes_a_prefix_that_fits_and_follows_any_other(engine):
    assert ask(engine, CHAT, answer_prefix="Os", choices=["Paris", "Oslo"]).text == "lo"
    assert ask(engine, CHAT, answer_prefix="Oslo", choices=["Paris", "Oslo"]).text == ""
    assert ask(engine, CHAT, answer_prefix="City: ", choices=["Paris", "Oslo"]).text in ("Paris", "Oslo")
    prefix = '{"name": "Bo'
    rest = ask(engine, CHAT, answer_prefix=prefix, response_format=models.PERSON_FORMAT, max_new_tokens=40).text
    jsonschema.validate(json.loads(prefix + rest), models.PERSON)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "(a"}, "regex: is not supported"),
        ({"regex": "(?=a)b"}, "regex: is not supported"),
        ({"regex": "(((a{1000}){1000}){1000}){4}"}, "regex: "),
        ({"choices": ["<|im_end|>x"]}, "choices: has a grammar that could not be followed"),
        ({"regex": "a" * 70000}, "regex: is past the limit of 64 KiB"),
        ({"regex": "a", "choices": ["a"]}, "choices: can't be combined with regex"),
        ({"choices": ["a", ""]}, "choices.1: "),
        ({"choices": ["a"], "banned_strings": "A"}, "banned_strings: rule out every"),
        ({"regex": "no way", "banned_strings": ["o w"]}, "banned_strings: leave no token"),
        ({"allowed_token_ids": [81], "banned_strings": ["a"]}, "banned_strings: leave no token"),
        ({"banned_strings": ["a"] * 65}, "banned_strings: "),
        ({"dry_base": 0.5}, "dry_base: "),
        ({"xtc_probability": float("nan")}, "xtc_probability: "),
        ({"answer_prefix": "{", "tools": [models.WEATHER], "tool_choice": "weather"}, "answer_prefix: can't be"),
    ],
)
def test_a_bad_value_is_named_and_the_engine_lives(engine, fields, message):
    with pytest.raises(RequestError, match=f"^{message}"):
        ask(engine, CHAT | fields)
    assert ask(engine, CHAT, max_new_tokens=1).text
