"""N-gram speculation, set up as docs/performance.md shows."""

import re

import pytest

from tests.support.models import CHAT, HEAL, MIX, RAW, ROOT, assert_greedy
from tests.support.processes import Server, together
from tests.support.runners import cog_on

(ARGUMENTS,) = re.findall(r"SPOUT_ENGINE_ARGS='(.*speculative.*)'", (ROOT / "docs/performance.md").read_text())
VERSE = "The keeper climbed the stairs, cleaned the great lens, and lit the lamp at dusk.\n"
# Its first guesses are wrong, and the later ones right.
COPY = RAW | {"prompt": f"{VERSE * 3}The keeper fed the cat.\nThe keeper", "temperature": 0, "max_new_tokens": 32}
# These go through the sampler, and can only choose the likeliest token.
NARROW = [COPY | {"temperature": 1.5, "top_k": 1}, COPY | {"temperature": 0.7, "top_k": 0, "top_p": 0.001}]
SAMPLED = COPY | {"temperature": 1.5, "min_tokens": 32, "seed": 7}


@pytest.mark.small_model
def test_speculation_changes_no_greedy_text_and_samples_soundly():
    with Server("serve", "--port", "0", engine_args=ARGUMENTS) as server:

        def answer(fields):
            return server.http.post("/generate/", json=fields).json()["response"]

        assert_greedy(answer(COPY), COPY)
        accepted = re.search(r"spec_decode_num_accepted_tokens_total\S* (\d+)", server.http.get("/metrics").text)
        assert int(accepted[1]) > 10

        *copies, mixed, healed, sampled = together(answer, [COPY, *NARROW, MIX, HEAL, SAMPLED])
        for text in copies:
            assert_greedy(text, COPY)
        assert_greedy(mixed, CHAT)
        assert healed == answer(HEAL)
        assert sampled == answer(SAMPLED) != copies[0]
        for sampler in (
            {"dry_multiplier": 0.8},
            {"banned_strings": ["THE CAT"]},
            {"mix_prompt": "Hi", "prompt": "Ho"},
        ):
            beside, own = together(answer, [COPY, COPY | sampler])
            assert_greedy(beside, COPY)
            assert own == answer(COPY | sampler) != beside
        assert server.http.post("/generate/", json=COPY | {"min_p": 0.1}).json()["error"]["param"] == "min_p"


@pytest.mark.slow
@pytest.mark.small_model
def test_the_samplers_beside_speculation_on_the_gpus_runner():
    ngram = {"method": "ngram_gpu", "num_speculative_tokens": 2, "prompt_lookup_min": 2, "prompt_lookup_max": 3}
    count = COPY | {"prompt": "one two three four five, one two three four five, one", "max_new_tokens": 5}
    mix = {"mix_prompt": "red green blue, red green blue, red", "mix_alpha": 1}
    extras = [{}, mix, {"dry_multiplier": 100}, {"answer_prefix": " tw", "token_healing": True}]
    with cog_on("V2", {"speculative_config": ngram, "max_num_seqs": 8}, max_model_len=128) as cog:
        plain, mixed, dry, healed = together(lambda extra: cog.predict_text(count | extra), extras)
    assert_greedy(plain, count)
    assert_greedy(mixed, count | {"prompt": mix["mix_prompt"]})
    assert_greedy(" tw" + healed, count)
    assert not dry.startswith(" two")
