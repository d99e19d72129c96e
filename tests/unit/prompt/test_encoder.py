"""The cache of token ids changes no id, and saves what it should."""

from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import assume, example, given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers

from engine import Request
from engine.prompt import encoder
from engine.prompt.encoder import Encoder
from engine.prompt.prompter import Prompter
from tests.support.fuzz import texts
from tests.support.models import mistral_tokenizer, prompt_ids, smol_tokenizer

pytestmark = pytest.mark.each_vllm
# Some of these overlap, extend one another, or begin with what another strips.
ADDED = ["<a>", "<b>", "[c]", "<a>x", "x<a>", "><", ">x", "[c", "a", " [d]", "(e) ", "\n"]
TEXTS = st.lists(st.sampled_from([*ADDED, " ", "  ", "x", "X", "<", ">"]), min_size=8, max_size=30).map("".join)
TEMPLATES = {"smol": None, "orca": None, "mistral": "mistral"}
PLAIN = dict.fromkeys(("lstrip", "rstrip", "single_word", "normalized"), False)
NORMALISED = PLAIN | {"normalized": True}
FLAGS = st.fixed_dictionaries(dict.fromkeys(PLAIN, st.booleans()))
SENTENCE = "The sea was calm and grey that morning. "


def cutting_everywhere():
    return patch.object(encoder, "SHORT_CHARACTERS", 1)


def chat(turns, **fields):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[n % 2], "content": f"{n}. {SENTENCE * 10}"} for n in range(turns)]} | fields


@pytest.fixture
def tokenised(monkeypatch):
    """The texts that reach the tokenizer."""
    seen, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, text: seen.append(text) or encode(self, text))
    return seen


@cache
def prompter_of(name):
    return Prompter(smol_tokenizer() if name == "smol" else mistral_tokenizer(name == "orca"), TEMPLATES[name])


@given(
    st.dictionaries(st.sampled_from(ADDED), FLAGS, min_size=1, max_size=4),
    st.sampled_from(["first", "always", "never", "legacy"]),
    st.lists(TEXTS, min_size=5, max_size=5),
)
@example({"<a>": PLAIN | {"lstrip": True, "rstrip": True}}, "first", ["x  <a>  x <a> x"])
@example({"<a>": PLAIN, "<a>x": PLAIN | {"lstrip": True}}, "never", ["X <a>x"])
@example({"<a>": NORMALISED | {"lstrip": True}, ">x": PLAIN}, "never", ["X <a>x"])
@example({"[c]": NORMALISED, "[c": PLAIN}, "always", ["X[c]X"])
@example({"<a>": NORMALISED}, "legacy", ["X<a>X"])
def test_fuzz_added_tokens_of_any_kind_keep_their_ids(added, leading_space, samples):
    assume(not added.get("\n", PLAIN)["lstrip"])  # tokenizers itself can panic on that.
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(sorted({*"".join(ADDED), *"▁X"}))}, []))
    if leading_space == "legacy":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=leading_space)
    tokenizer.add_tokens([AddedToken(text, **flags) for text, flags in added.items()])
    cached = Encoder(tokenizer, added)
    with cutting_everywhere():
        for text in samples * 2:
            assert tokenizer.encode(text).ids == cached.encode_cached(text, None)


@pytest.mark.parametrize("name", TEMPLATES)
@given(st.lists(texts.filter(str.strip), min_size=1, max_size=5))
def test_fuzz_a_growing_chat_keeps_its_ids(name, contents):
    prompter, messages = prompter_of(name), []
    for content in contents:
        request = Request(content, messages=messages or None)
        with patch.object(encoder, "SHORT_CHARACTERS", 10**9):
            whole = prompter.tokenize(request)
        with cutting_everywhere():
            assert prompter.tokenize(request) == whole
        messages = [*messages, {"role": "user", "content": content}, {"role": "assistant", "content": content}]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_chats_next_turn_tokenises_little_more_than_what_is_new(name, tokenised):
    prompter_of(name).tokenize(Request(**chat(99)))
    tokenised.clear()
    ids = prompter_of(name).tokenize(Request(**chat(101)))
    assert 0 < sum(map(len, tokenised)) < 2500
    assert name != "smol" or ids == prompt_ids(chat(101))


def test_only_the_same_salt_shares_pieces(tokenised):
    def calls(salt):
        tokenised.clear()
        prompter.tokenize(Request(**chat(9, cache_salt=salt)))
        return len(tokenised)

    prompter = Prompter(smol_tokenizer())
    cold = calls(None)
    assert [calls(salt) for salt in ("ann", "bo", "ann", None)] == [cold, cold, 0, 0] and cold > 1


def test_the_cache_drops_the_oldest_and_skips_a_huge_piece(monkeypatch, tokenised):
    def is_kept(text):
        tokenised.clear()
        assert cached.encode_cached(text, None) == smol_tokenizer().encode(text)
        return not tokenised

    monkeypatch.setattr(encoder, "CACHE_BYTES", 20_000)
    cached = Encoder(smol_tokenizer().backend_tokenizer, [])
    first, *_, last = documents = [f"{n}. {SENTENCE * 30}" for n in range(20)]
    assert not any(map(is_kept, [*documents, SENTENCE * 400, SENTENCE * 400]))
    assert is_kept(last) and not is_kept(first)
