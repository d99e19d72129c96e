from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine.decoding.text import Detokenizer, StopMatcher
from engine.decoding.vocabulary import Vocabulary
from tests.support.models import mistral_tokenizer, smol_tokenizer

both = pytest.mark.parametrize("load", [smol_tokenizer, mistral_tokenizer])
fragments = st.sampled_from(["🦩", "🧑‍🚀", "鬱", "\ufffd", " ", "  ", "\n", "a", "ab", "the", "é"])
texts = st.lists(fragments | st.text(st.characters(codec="utf-8"), max_size=3), max_size=12).map("".join)


@cache
def vocabulary(load):
    return Vocabulary(load().backend_tokenizer, len(load()))


def deltas(load, ids, size=1, stops=()):
    stage = Detokenizer(vocabulary(load).pieces, stops, strip_space=vocabulary(load).pads_start)
    pushed = [stage.push(ids[start : start + size]) for start in range(0, len(ids), size) if not stage.stopped]
    return [*pushed, stage.finish()]


def cut(text, stops):
    ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
    return text[: min(ends)[1]] if ends else text


@both
@given(texts, st.integers(1, 4), st.lists(texts.filter(bool), max_size=3))
def test_deltas_join_to_the_whole_decode(load, text, size, stops):
    ids = load().encode(text)
    assert "".join(deltas(load, ids, size, stops)) == cut(load().decode(ids, skip_special_tokens=True), stops)


@both
@given(st.lists(st.integers(0, 31_999) | st.integers(0, 300), max_size=12))
def test_any_ids_decode_as_the_tokenizer_does(load, ids):
    ids += load().encode("end", add_special_tokens=False)
    ours, theirs = "".join(deltas(load, ids)), load().decode(ids, skip_special_tokens=True)
    if load is mistral_tokenizer and "\ufffd" in theirs:
        # One bad byte makes Mistral's decoder replace a whole run of byte tokens, but a stream has already sent some.
        remaining = iter(ours)
        assert all(character in remaining for character in theirs.replace("\ufffd", ""))
    else:
        assert ours == theirs


@both
def test_every_token_alone(load):
    pieces = vocabulary(load).pieces
    anchor = load().convert_tokens_to_ids("a")
    decoded = load().backend_tokenizer.decode_batch([[anchor, token] for token in range(len(pieces))])
    assert ["a" + piece.decode(errors="replace") for piece in pieces] == decoded


@given(st.lists(st.text("ab", max_size=3)), st.lists(st.text("ab", min_size=1, max_size=5), max_size=3))
def test_only_what_could_become_a_stop_is_held(parts, stops):
    matcher, seen, sent = StopMatcher(stops), "", ""
    for part in parts:
        seen += part
        sent += matcher.push(part)
        if matcher.stopped:
            break
        held = next((seen[i:] for i in range(len(seen)) if any(stop.startswith(seen[i:]) for stop in stops)), "")
        assert sent + held == seen
    assert sent + matcher.flush() == cut(seen, stops)


def test_a_long_stop_string_does_not_delay_the_first_token():
    assert deltas(smol_tokenizer, smol_tokenizer().encode("Hello there"), stops=["#" * 40])[0] == "Hello"


@both
def test_a_character_cut_by_the_limit_is_left_out(load):
    assert "".join(deltas(load, load().encode("a🦩")[:-1])) == "a"


@pytest.mark.parametrize(("load", "count"), [(smol_tokenizer, 31_985), (mistral_tokenizer, 15_763)])
def test_extensions_of_a_space(load, count):
    assert vocabulary(load).extension_mask(b" ").sum() == count


@both
@given(st.integers(20, 31_999))
def test_extensions_are_exactly_the_tokens_with_that_prefix(load, token):
    pieces = vocabulary(load).pieces
    expected = [other for other, piece in enumerate(pieces) if piece.startswith(pieces[token])]
    assert vocabulary(load).extension_mask(pieces[token]).nonzero()[0].tolist() == expected


def test_mistrals_byte_tokens_are_bytes():
    table, ids = vocabulary(mistral_tokenizer), mistral_tokenizer().convert_tokens_to_ids
    assert [table.pieces[ids(piece)] for piece in ("<0x20>", "▁", "<0xE9>", "<s>")] == [b" ", b" ", b"\xe9", b""]
    assert table.extension_mask(b"\xe9")[ids("長")]
