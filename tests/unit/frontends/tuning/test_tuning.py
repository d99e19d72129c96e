"""The parts of `spout quantize` and `spout compare` that need no engine."""

import json
import math
from array import array

import numpy as np
import pytest

from engine import RequestError, Settings, SetupError
from engine.frontends.data.examples import Example
from engine.frontends.tuning.calibration import gather, split
from engine.frontends.tuning.output import appearing_whole
from engine.frontends.tuning.quantize import Options, quantize
from engine.frontends.tuning.report import print_report
from engine.frontends.tuning.scoring import Position, Score
from engine.frontends.tuning.statistics import compare_scores, divergence
from engine.request.messages import Message
from engine.weights.quantize import Recipe, choose_group_size
from tests.support.repositories import LLAMA_8B
from tests.support.thinking import scripted
from tests.unit.frontends.init.test_init import checkpoint_files, write


def position(logprobs, token):
    top = np.argsort(-logprobs)[:20]
    return Position(b"%d," % token, logprobs[token], tuple(b"%d," % one for one in top), array("f", logprobs[top]))


def normalised(logits):
    return logits - np.logaddexp.reduce(logits)


@pytest.mark.parametrize("noise", [0, 0.1, 0.5, 2, 10])
def test_the_divergence_is_a_close_lower_bound(noise):
    rng, found, whole = np.random.default_rng(0), [], []
    for _ in range(200):
        a = normalised(-2 * np.log(np.arange(1, 500)) + rng.normal(size=499))
        b = normalised(a + noise * rng.normal(size=499))
        found.append(divergence(position(a, 0), position(b, 0)))
        whole.append((np.exp(a) * (a - b)).sum())
        assert 0 <= found[-1] <= whole[-1] + 1e-3
    assert sum(found) + 1e-6 >= (0.85 if noise <= 2 else 0.5) * sum(whole)


def said(text, **fields):
    return Message(role="assistant", content=text, **fields)


def scored(line, pieces, chance, answer, reference="ab"):
    rest = math.log(1 - chance)
    positions = [
        Position(
            one,
            math.log(chance),
            (one, b"?") if chance > 0.5 else (b"?", one),
            array("f", sorted([math.log(chance), rest], reverse=True)),
        )
        for one in pieces
    ]
    example = Example(line, {"prompt": f"Question {line}"}, reference and said(reference))
    return Score(example, example.reference, positions, said(answer))


def test_a_comparison_counts_tokens_and_examples(capsys):
    first = [scored(1, [b"a", b"b"], 0.8, " ab\n"), scored(2, [b"a", b"b"], 0.8, "ab"), scored(3, [], 0.8, "")]
    second = [scored(1, [b"a", b"b"], 0.8, "ab"), scored(2, [b"a", b"b"], 0.2, "\x1b[2Jno"), scored(3, [b"a"], 0.8, "")]
    result = compare_scores(first, second)
    assert (result["examples"], result["skipped"], result["tokens"], result["top1_agreement"]) == (2, 1, 4, 0.5)
    assert result["mean_kl"] == pytest.approx(0.3 * math.log(4), abs=1e-3)
    assert result["mean_kl_interval"] == pytest.approx([0, 0.6 * math.log(4)], abs=1e-3)
    assert (result["a"]["perplexity"], result["b"]["perplexity"]) == pytest.approx((1.25, 2.5))
    assert (result["a"]["exact_match"], result["b"]["exact_match"]) == (1, 0.5)
    assert result["a"]["exact_match_interval"] == pytest.approx([0.342, 1], abs=1e-3)
    assert [one["line"] for one in result["most_different"]] == [2, 1]
    named = result | {key: result[key] | {"model": key} for key in "ab"}
    print_report(named, as_json=False)
    assert "50.0% (9.5% to 90.5%), 1 of 2" in (text := capsys.readouterr().out) and "1 more that were too long" in text
    print_report(named, as_json=True)
    assert json.loads(capsys.readouterr().out)["b"]["exact_matches"] == 1


def test_only_tokens_that_both_tokenizers_have_in_one_place_are_compared():
    added, spelt = scored(1, [b"<x>", b"a", b"b"], 0.8, "", None), scored(1, [b"<", b"x>", b"a", b"b"], 0.8, "", None)
    result = compare_scores([added], [spelt])
    assert (result["tokens"], result["mean_kl"]) == (2, pytest.approx(0, abs=1e-4))
    assert result["a"]["perplexity"] is result["a"]["exact_match"] is result["mean_kl_interval"] is None


def examples(count, repeats=1):
    return [Example(n + 1, {"prompt": f"Ask {n % (count // repeats)}."}, said(f"Reply {n}.")) for n in range(count)]


def test_no_question_is_both_calibrated_on_and_checked_with():
    calibrated, checked = split(examples(90, repeats=3), 24)
    assert (len(calibrated), len(checked)) == (72, 6)
    assert {one.fields["prompt"] for one in calibrated}.isdisjoint(one.fields["prompt"] for one in checked)


@pytest.mark.parametrize("count", [0, 3, 100])
def test_the_models_own_text_makes_up_for_too_few_examples(count):
    with scripted("plain", *(f" my own words {n}<|im_end|>" for n in range(200))).engine() as engine:
        found = gather(engine, examples(count), Recipe(1, 8, 64, 2), 10)
        text = engine.detokenize(sum(found.samples, []))
    assert [len(sample) for sample in found.samples] == [64] * 8 and len(found.held_out) == (8 if count == 3 else 10)
    assert ("<|im_start|>assistant\nReply" in text, "my own words" in text) == (count > 0, count < 100)
    assert not any(f"user\n{one.fields['prompt']}<" in text for one in found.held_out)


@pytest.mark.parametrize(
    ("config", "size"),
    [({}, 128), ({"hidden_size": 576, "num_attention_heads": 9}, 64), ({"moe_intermediate_size": 1440}, 32)],
)
def test_the_group_size_is_the_largest_that_fits(config, size):
    assert choose_group_size(LLAMA_8B | config) == size
    with pytest.raises(SetupError, match="layers with 1,000 inputs, which can't be cut into groups of 32"):
        choose_group_size(LLAMA_8B | config | {"intermediate_size": 1000})


def test_the_output_appears_whole_or_not_at_all(tmp_path):
    out = tmp_path / "new/out"
    with pytest.raises(KeyboardInterrupt), appearing_whole(str(out)) as folder:
        (folder / "half").touch()
        with pytest.raises(SetupError, match="Another `spout quantize`"), appearing_whole(str(out)):
            pass
        assert (folder / "half").exists() and not out.exists()
        raise KeyboardInterrupt
    assert not list(out.parent.iterdir())

    write(tmp_path / "new/.out.partial", {"UNFINISHED": b"", "checkpoint/killed": b""})
    with appearing_whole(str(out)) as folder:
        (folder / "whole").touch()
    assert [path.name for path in out.parent.rglob("*")] == ["out", "whole"]


def test_the_users_files_are_never_overwritten(tmp_path):
    write(tmp_path, {"full/mine": b"1", "file": b"1", ".beside.partial/mine": b"1"})
    for name in ("full", "file", "beside"):
        with pytest.raises(RequestError, match="^OUT: "), appearing_whole(str(tmp_path / name)):
            pass
    with pytest.raises(SetupError, match="Could not write"), appearing_whole(str(tmp_path / "late")):
        write(tmp_path, {"late/mine": b"1"})
    assert [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()] == [b"1"] * 4


def test_bad_input_is_refused_before_any_engine_starts(tmp_path, monkeypatch):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    model = write(tmp_path / "model", checkpoint_files())
    (tmp_path / "empty.jsonl").touch()
    for options, message in [
        ({"max_kl": math.nan}, "max_kl: "),
        ({"group_size": 100}, "group_size: should be one of 128, 64, 32"),
        ({"prompt": "{a}"}, "--data"),
        ({"data": str(tmp_path / "empty.jsonl")}, "data: .*empty.jsonl"),
        ({"data": str(tmp_path / "none.jsonl")}, "data: .*none.jsonl"),
    ]:
        with pytest.raises(RequestError, match=message):
            quantize(None, Settings(), model, str(tmp_path / "out"), Options(**{"max_kl": 1} | options))
    assert not (tmp_path / "out").exists()
