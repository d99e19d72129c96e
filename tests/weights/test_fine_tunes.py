"""From a trainer's folder to a checked AWQ deployment, with the real auto-round, engine and Cog server."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import Engine, Request
from engine.frontends.cli.tuning import MAX_KL
from tests.support import checkpoints, models
from tests.support.adapters import load_model, reference_with, write_adapter
from tests.support.fine_tunes import ANSWER, QUESTIONS, UNSEEN, quantise_briefly, train_rex, write_alpaca
from tests.support.pictures import ONE_TILE, VISION, disc
from tests.support.processes import Server, spout

UNSET = {"model": "", "dtype": ""}
slow = pytest.mark.slow


def figures(*arguments, **settings):
    done = spout(*arguments, "--json", **UNSET | settings)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.fixture(scope="module")
def unseen(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "unseen.jsonl"
    path.write_text("".join(json.dumps({"prompt": prompt}) + "\n" for prompt in UNSEEN))
    return path


@pytest.mark.timeout(1800)
@pytest.mark.parametrize("layers", [2, pytest.param(None, marks=slow)], ids=["two layers", "whole"])
def test_an_adapter_with_an_added_token_is_quantised_and_streams_from_a_project(tmp_path, layers):
    adapter, data = train_rex(tmp_path / "final", layers), write_alpaca(tmp_path / "train.json", QUESTIONS)
    out, cache = tmp_path / "rex-awq", {"cache_dir": tmp_path / "cache"} if layers else {}
    result = figures("quantize", adapter, out, "--data", data, "--iterations", 5, **cache)
    assert result["mean_kl"] < MAX_KL and result["a"]["exact_match"] == result["b"]["exact_match"] == 1
    record, config = (json.loads((out / name).read_text()) for name in ("spout.json", "config.json"))
    assert (record["source"], record["merged_adapter"], record["recipe"]["group_size"]) == (str(adapter), True, 64)
    assert config["quantization_config"]["quant_method"] == "awq"
    assert not re.search("Rex|merged/", json.dumps(record)), "An example or a path of the cache got in."
    assert not list(tmp_path.glob(".*")) and (out / "generation_config.json").exists()

    done = spout("init", tmp_path / "rex", "--model", out, "--temperature", 0, **UNSET)
    assert done.returncode == 0 and "spout quantize" not in done.stdout, done.stderr
    with Server("cog", "--port", "0", folder=tmp_path / "rex", **UNSET) as cog:
        chunks = cog.stream_text({"prompt": "Hello number 77. Who are you?"})
    assert len(chunks) > 1 and "".join(chunks) == ANSWER


@slow
def test_compares_figures_are_those_of_transformers_and_peft(tmp_path):
    adapter, rows = write_adapter(tmp_path / "adapter", strength=0.03), []
    base, tuned = load_model(), reference_with(adapter)
    divergences, agreed, losses = [], [], []
    for number, prompt in enumerate(UNSEEN[:6]):
        ids = models.prompt_ids({"prompt": prompt})
        text = models.decode(models.generate(ids, 24)).strip()
        rows.append({"instruction": prompt, "output": text, "id": number})
        answer = models.smol_tokenizer().encode(text + "<|im_end|>")
        with torch.no_grad():
            a, b = (
                model(torch.tensor([ids + answer])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
                for model in (base, tuned)
            )
        divergences += (a.exp() * (a - b)).sum(-1).tolist()
        agreed += (a.argmax(-1) == b.argmax(-1)).tolist()
        losses += (-b[range(len(answer)), answer]).tolist()
    (data := tmp_path / "test.json").write_text(json.dumps(rows))
    result = figures("compare", models.SMALL, adapter, "--data", data, dtype="float32")
    whole = sum(divergences) / len(divergences)
    print(f"mean_kl is {result['mean_kl'] / whole:.1%} of the divergence over the whole vocabulary, {whole:.4f}")
    assert result["tokens"] == len(losses) and 0.8 * whole < result["mean_kl"] < 1.01 * whole
    assert result["top1_agreement"] == pytest.approx(sum(agreed) / len(agreed), abs=0.01)
    assert result["b"]["perplexity"] == pytest.approx(torch.tensor(losses).mean().exp().item(), rel=0.01)
    assert result["a"]["perplexity"] < result["b"]["perplexity"] and len(result["most_different"]) == 3


@slow
@pytest.mark.timeout(7200)
@pytest.mark.parametrize("size", ["135M", "360M", "1.7B"])
def test_the_gate_passes_a_good_quantisation(tmp_path, unseen, size):
    """`pytest -s` prints the figures of docs/fine-tunes.md."""
    model, out = f"HuggingFaceTB/SmolLM2-{size}-Instruct", tmp_path / "awq"
    quicker = ["--iterations", 5, "--data", unseen] if size != "360M" else []
    result = figures("quantize", model, out, *quicker)
    print(size, "held out:", {name: result[name] for name in ("mean_kl", "top1_agreement", "tokens")})
    if size == "360M":
        checkpoints.write_awq(rounded := tmp_path / "rounded", load_model(models.fetch(model)).requires_grad_(False))
        ours, plain = (figures("compare", model, one, "--data", unseen)["mean_kl"] for one in (out, rounded))
        print(size, "unseen prompts:", ours, "and with plain rounding:", plain)
        assert ours <= plain / 2


@slow
def test_the_gate_fails_a_corrupted_layer_and_leaves_nothing(tmp_path, monkeypatch, capsys):
    from engine import Settings, SetupError
    from engine.frontends.tuning import quantize as command

    def write_corrupted(source, samples, recipe, folder, *_):
        checkpoints.write_awq(tmp_path / "rounded")
        shutil.copytree(tmp_path / "rounded", folder, dirs_exist_ok=True)
        weights = load_file(path := next(folder.glob("*.safetensors")))
        for name in [name for name in weights if ".layers.15." in name and name.endswith("qweight")]:
            weights[name] = weights[name].flip(0).contiguous()
        save_file(weights, path, {"format": "pt"})

    monkeypatch.setattr(command, "write_awq", write_corrupted)
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    data = write_alpaca(tmp_path / "train.json", QUESTIONS)
    with pytest.raises(SetupError, match="past the limit of .*nothing was written. Try --iterations 400"):
        command.quantize(
            Engine, Settings(), models.SMALL, str(tmp_path / "out/awq"), command.Options(MAX_KL, str(data))
        )
    print(report := capsys.readouterr().out)
    assert "KL divergence of B from A" in report and not list((tmp_path / "out").iterdir())


@slow
def test_a_vision_model_keeps_its_tower_and_still_sees(tmp_path):
    folder = quantise_briefly(VISION, tmp_path / "awq")
    names = load_file(next(folder.glob("*.safetensors"))).keys()
    assert (
        all(".text_model.layers." in name for name in names if name.endswith("qweight")) and "lm_head.weight" in names
    )
    with Engine(model=folder, max_model_len=256, engine_args={"mm_processor_kwargs": ONE_TILE}) as engine:
        request = Request("What colour is the circle?", images=[disc("red")], temperature=0, max_tokens=12)
        assert "red" in engine.generate(request).text.lower()
