"""Both runners must give transformers' text, and so each other's."""

import json

import jsonschema
import pytest

from tests.support import models
from tests.support.models import CHAT, HEAL, decode, prompt_ids
from tests.support.processes import together

pytestmark = [pytest.mark.small_model, pytest.mark.each_vllm]
# The interpreter takes about a second for each token.
SHORT = {"max_new_tokens": 6}
MIX = CHAT | SHORT | {"prompt": "Describe the sea.", "mix_prompt": "Describe a desert.", "mix_alpha": 0.5}


def streamed(cog, fields):
    chunks = cog.stream_text(fields)
    assert len(chunks) > 1
    return "".join(chunks)


def test_plain(cog):
    models.assert_greedy(streamed(cog, CHAT | SHORT), CHAT | SHORT)


def test_healed(cog):
    *kept, last = prompt_ids(HEAL)
    healed = models.mix_reference(kept, kept, 0, SHORT["max_new_tokens"], models.extensions_of(last))
    assert decode([last]) + streamed(cog, HEAL | SHORT) == decode(healed)


def test_mixed_beside_a_plain_request(cog):
    mixed, plain = together(lambda fields: streamed(cog, fields), [MIX, CHAT | SHORT])
    halves = prompt_ids(MIX), prompt_ids({"prompt": MIX["mix_prompt"]})
    assert mixed == decode(models.mix_reference(*halves, MIX["mix_alpha"], MIX["max_new_tokens"]))
    assert mixed not in [decode(models.generate(ids, MIX["max_new_tokens"])) for ids in halves]
    models.assert_greedy(plain, CHAT | SHORT)


def test_a_seed_repeats_a_sampled_answer(cog):
    fields = models.RAW | {"prompt": "My favourite", "temperature": 2, "max_new_tokens": 3}
    first, again, other = together(lambda seed: cog.predict_text(fields | {"seed": seed}), [1, 1, 2])
    assert first == again != other


def test_a_schema_holds(cog):
    schema = {"enum": ["red", "green"]}
    response_format = {"type": "json_schema", "json_schema": {"name": "colour", "schema": schema}}
    jsonschema.validate(json.loads(cog.predict_text(CHAT | {"response_format": response_format})), schema)


@pytest.mark.parametrize("extra", [{}, {"mix_prompt": "Sing.", "mix_alpha": 0}], ids=["plain", "mix"])
def test_logprobs_are_transformers(cog, extra):
    fields = models.CONTINUE | extra | {"max_new_tokens": 2, "logprobs": 3, "prompt_logprobs": 3}
    metrics = cog.predict(fields)["metrics"]
    first, *entries = metrics["prompt_logprobs"] + metrics["logprobs"]
    rows, own = models.reference_logprobs([entry["token_id"] for entry in (first, *entries)])
    assert (first["token"], first["logprob"], len(entries)) == ("The", None, len(prompt_ids(fields)) + 1)
    assert [entry["logprob"] for entry in entries] == pytest.approx(own.tolist(), abs=1e-3)
    assert [[top["token_id"] for top in entry["top_logprobs"]] for entry in entries] == rows.topk(3).indices.tolist()


@pytest.mark.parametrize("extra", [{}, {"mix_prompt": "Sing."}], ids=["plain", "mix"])
def test_logit_bias_and_allowed_tokens(cog, extra):
    (pear,) = models.smol_tokenizer().encode(" pear")
    for fields in ({"logit_bias": {str(pear): 100}}, {"allowed_token_ids": [pear]}):
        assert cog.predict_text(CHAT | extra | fields | {"max_new_tokens": 2}) == " pear pear"
