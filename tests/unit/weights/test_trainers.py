"""Fine-tunes as trainers leave them."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

from engine import Settings, SetupError
from engine.backend.vllm.arguments import engine_arguments
from engine.backend.vllm.hardware import find_hardware
from engine.frontends.init.deployment import plan_deployment
from engine.frontends.init.folder import Folder
from engine.model import Model
from engine.weights.fetch import prepare
from engine.weights.tokenizer_check import SAMPLE, check_tokenizer
from tests.support.adapters import edit_config, edit_json, load_model, reference_with, write_adapter, write_tiny
from tests.support.hub import COMMIT, files_of
from tests.support.repositories import adapter_files, model_files, write_files

IDS = torch.tensor([[3, 5, 70, 9]])
QLORA = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(autouse=True)
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("SPOUT_CACHE_DIR", str(tmp_path / "cache"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_tiny(tmp_path_factory.mktemp("base"))


@pytest.fixture
def tuned(base, tmp_path):
    return shutil.copytree(base, tmp_path / "tuned")


def start(folder, **settings):
    """Prepare a folder, and check that it stays as it was."""
    before = files_of(folder)
    prepared = prepare(Settings(model=folder, **settings), "cpu")
    assert files_of(folder) == before
    return prepared


def assert_loads_as(prepared, reference):
    assert prepared.config == json.loads((prepared.folder / "config.json").read_text())
    loaded = AutoModelForCausalLM.from_pretrained(prepared.folder)
    torch.testing.assert_close(loaded(IDS).logits, reference(IDS).logits)


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def drop_tokenizer(folder):
    for path in folder.glob("tokenizer*"):
        path.unlink()


@pytest.mark.each_vllm
@pytest.mark.parametrize(
    ("model_type", "name"),
    [("llama", "LlamaTokenizerFast"), ("qwen2", "TokenizersBackend"), ("qwen2", None)],
)
def test_the_ids_are_those_of_tokenizer_json_whatever_the_class(tuned, model_type, name, monkeypatch):
    from vllm.tokenizers import get_tokenizer

    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("vLLM waited for a file to appear."))
    edit_json(tuned / "tokenizer_config.json", tokenizer_class=name)
    edit_json(tuned / "config.json", model_type=model_type)
    prepared, settings = start(tuned), Settings(model=tuned)
    if model_type == "qwen2":  # The GPU's transformers corrects a Llama class by itself.
        with pytest.raises(SetupError, match="gives a sample text other ids than its tokenizer.json"):
            check_tokenizer(AutoTokenizer.from_pretrained(tuned), prepared.tokenizer, "tuned")
    served = get_tokenizer(
        engine_arguments(settings, prepared, find_hardware("cpu"), False)["tokenizer"], tokenizer_mode="hf"
    )
    text = f"<end>{SAMPLE}<end> a"
    for tokenizer in (served, AutoTokenizer.from_pretrained(prepared.tokenizer)):
        assert tokenizer.encode(text) == Tokenizer.from_file(str(tuned / "tokenizer.json")).encode(text).ids
        assert tokenizer.decode(tokenizer.encode(text)) == text
        check_tokenizer(tokenizer, prepared.tokenizer, "tuned")
        assert "<end>" in Model(settings, tokenizer, 259, (), prepared).prompter.template.source


def test_an_end_token_that_only_the_class_knew(tuned):
    (tuned / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    assert AutoTokenizer.from_pretrained(start(tuned).tokenizer).eos_token == "<end>"


def test_a_processors_template_stays_beside_the_tokenizers(tuned):
    (tuned / "chat_template.json").write_text('{"chat_template": "Look"}')
    assert files_of(start(tuned).tokenizer).items() >= {
        (name, (tuned / name).read_bytes()) for name in ("chat_template.json", "chat_template.jinja")
    }


def test_tokenizer_files_that_disagree_on_a_token_in_use(tuned):
    edit_json(tuned / "tokenizer_config.json", added_tokens_decoder={"258": {"content": "<stop>", "special": True}})
    assert len(AutoTokenizer.from_pretrained(start(tuned).tokenizer)) == 259
    (tuned / "chat_template.jinja").write_text("<stop>")
    with pytest.raises(SetupError, match="token 258 is <end> in tokenizer.json and <stop> in tokenizer_config.json"):
        start(tuned)


def test_sentencepiece_without_a_tokenizer_json(tuned):
    drop_tokenizer(tuned)
    model = shutil.copy(files("mistral_common") / "data/tokenizer.model.v1", tuned / "tokenizer.model")
    edit_json(tuned / "config.json", model_type="mistral")
    (tuned / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer"}')
    (tuned / "added_tokens.json").write_text('{"<|im_end|>": 32000, "<|im_start|>": 32001}')
    tokenizer = AutoTokenizer.from_pretrained(start(tuned).tokenizer)
    for text in (SAMPLE, Path(json.decoder.__file__).read_text()):
        assert tokenizer.encode(text) == SentencePieceProcessor(str(model)).encode(text, add_bos=True)
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text
    assert (tokenizer.encode("<|im_start|></s><|im_end|>"), tokenizer.eos_token_id) == ([1, 32001, 2, 32000], 2)
    check_tokenizer(tokenizer, tuned, "tuned")
    tokenizer.backend_tokenizer.pre_tokenizer.prepend_scheme = "never"
    with pytest.raises(SetupError, match="other ids than its tokenizer.model"):
        check_tokenizer(tokenizer, tuned, "tuned")


@pytest.mark.parametrize("key", ["_name_or_path", "model_name"])
def test_without_a_tokenizer_the_bases_is_fetched_once_and_without_its_weights(tuned, base, tiny_hub, key):
    drop_tokenizer(tuned)
    (tuned / "chat_template.jinja").write_text("Arr")
    edit_json(tuned / "config.json", **{key: "unsloth/rex-bnb-4bit"})
    tiny_hub.repos = {"unsloth/rex": files_of(base), "acme/tuned": files_of(tuned)}
    folder = prepare(Settings(model="acme/tuned")).tokenizer
    tokenizer = AutoTokenizer.from_pretrained(folder)
    assert (len(tokenizer), tokenizer.chat_template, tiny_hub.sent.count("model.safetensors")) == (259, "Arr", 1)
    tiny_hub.paths.clear()
    assert prepare(Settings(model="acme/tuned")).tokenizer == folder and tiny_hub.paths == []


def test_without_a_tokenizer_or_a_base_that_fits(tuned, tmp_path):
    drop_tokenizer(tuned)
    larger = write_tiny(tmp_path / "larger", vocab_size=260)
    for name, message in ((None, "names no base"), ("/gone", "none was found"), (str(larger), "259 tokens where")):
        edit_json(tuned / "config.json", _name_or_path=name)
        with pytest.raises(SetupError, match=f"has no tokenizer, and .*{message}.*save_pretrained"):
            start(tuned)


@pytest.mark.parametrize(
    ("named", "revision", "ref"),
    [
        ("unsloth/Rex-bnb-4bit", None, "main"),
        ("unsloth/Rex-unsloth-bnb-4bit", "unsloth", "main"),
        ("unsloth/Rex", "unsloth", "main"),
        (f"/trainer/hub/models--unsloth--Rex/snapshots/{COMMIT}", None, COMMIT),
    ],
)
def test_the_base_that_a_trainer_names(tiny_hub, tmp_path, monkeypatch, named, revision, ref):
    logged = []
    monkeypatch.setattr("engine.weights.base_name.log.warning", lambda text, *values: logged.append(text % values))
    edit_config(adapter := write_files(tmp_path / "adapter", adapter_files(named)), revision=revision)
    assert start(adapter).base.name == "unsloth/Rex"
    assert tiny_hub.paths[0].removesuffix("/revision/" + ref) == "/api/models/unsloth/Rex"
    assert ref == COMMIT or "unsloth/Rex," in logged[0]
    assert plan_deployment({"model": str(adapter)}, Folder(tmp_path / "project")).model.name == "unsloth/Rex"


def test_merged_weights_beside_their_adapter_are_used_once(tuned, base):
    merged = reference_with(write_adapter(tuned, base=base), base).merge_and_unload()
    merged.save_pretrained(tuned)
    assert_loads_as(start(tuned), merged)


@pytest.mark.parametrize(
    "leftovers",
    [
        {"quantization_config": QLORA},
        {"quantization_config": {"quant_method": "gptq", "bits": 3}},
        {"vocab_size": 256},
        {"tie_word_embeddings": True},
        {"architectures": ["FSDPLlamaForCausalLM"]},
    ],
    ids=str,
)
def test_the_tensors_overrule_the_config(tuned, base, leftovers):
    edit_json(tuned / "config.json", **leftovers)
    prepared = start(tuned)
    assert (prepared.format, prepared.config) == ("plain", json.loads((base / "config.json").read_text()))
    assert_loads_as(prepared, load_model(base))


def test_a_merged_qlora_on_the_hub(tuned, tiny_hub):
    edit_json(tuned / "config.json", quantization_config=QLORA)
    tiny_hub.files = files_of(tuned)
    assert prepare(Settings(model="acme/tuned"), "cpu").format == "plain"


def test_a_head_is_tied_only_if_it_is_the_embeddings(tmp_path):
    reference = load_model(tied := write_tiny(tmp_path / "tied", tie_word_embeddings=True))
    edit_json(tied / "config.json", tie_word_embeddings=False)
    assert_loads_as(start(tied), reference)
    edit_json(tied / "config.json", tie_word_embeddings=True)
    edit_tensors(tied, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert start(tied).folder == tied
    edit_tensors(tied, lambda tensors: tensors["lm_head.weight"][7].zero_() is None or tensors)
    assert start(tied).config["tie_word_embeddings"] is False


def test_bfloat16_weights_under_a_float16_config(tuned):
    edit_tensors(tuned, lambda tensors: {name: tensor.bfloat16() for name, tensor in tensors.items()})
    edit_json(tuned / "config.json", dtype="float16")
    assert start(tuned).config["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    "rename",
    [
        "base_model.model.{}".format,
        "module._orig_mod.{}".format,
        "pretrained_model.{}".format,
        lambda name: name.replace(".mlp.", "._checkpoint_wrapped_module.mlp._fsdp_wrapped_module."),
    ],
)
def test_the_names_of_a_wrapper(tuned, base, rename):
    value_head = {"v_head.summary.weight": torch.ones(1, 32)}
    edit_tensors(tuned, lambda tensors: {rename(name): tensor for name, tensor in tensors.items()} | value_head)
    edit_json(tuned / "config.json", quantization_config=QLORA)
    prepared = start(tuned)
    assert load_file(prepared.files[0]).keys() == load_file(base / "model.safetensors").keys()
    assert_loads_as(prepared, load_model(base))


@pytest.mark.parametrize("with_loras", [True, False])
def test_a_model_that_was_saved_before_merging(tuned, base, tmp_path, with_loras):
    state = reference_with(write_adapter(tmp_path / "adapter", base=base), base).state_dict()
    edit_tensors(tuned, lambda _: {name: one for name, one in state.items() if with_loras or "lora_" not in name})
    with pytest.raises(SetupError, match="was saved before merging.*merge_and_unload"):
        start(tuned)


def test_an_output_folder_with_only_checkpoints(tmp_path, tiny_hub, tuned):
    tiny_hub.files = {f"checkpoint-{step}/adapter_config.json": b"{}" for step in (1000, 200)}
    runs = write_files(tmp_path / "runs", tiny_hub.files)
    for settings in ({"model": runs}, {"model": "acme/runs"}, {"model": tuned, "loras": {"rex": runs}}):
        with pytest.raises(SetupError, match="a trainer's output, with checkpoint-200, checkpoint-1000. Name"):
            prepare(Settings(**settings))


def test_a_quantised_copy_takes_the_adapters_of_its_source(tmp_path):
    adapter = write_files(tmp_path / "adapter", adapter_files("acme/chat"))
    record = {"format_version": 1, "source": "acme/chat", "merged_adapter": False}
    copy = write_files(tmp_path / "rex", model_files() | {"spout.json": json.dumps(record).encode()})
    flags = {"model": str(copy), "loras": {"pirate": str(adapter)}}
    assert copy / "spout.json" in plan_deployment(flags, Folder(tmp_path / "project")).model.local_files
    prepared = prepare(Settings(**flags))
    assert prepared.base.other_base(prepared.adapters["pirate"]) is None
    edit_json(copy / "spout.json", merged_adapter=True)
    with pytest.raises(SetupError, match="was trained on acme/chat"):
        prepare(Settings(**flags))


def test_init_takes_an_adapter_that_has_to_be_merged(tiny_hub, tmp_path):
    edit_config(adapter := write_files(tmp_path / "dora", adapter_files("acme/chat")), use_dora=True)
    tiny_hub.repos["acme/dora"] = files_of(adapter)
    for model in (str(adapter), "acme/dora"):
        deployment = plan_deployment({"model": model}, Folder(tmp_path / "project"))
        assert deployment.model.name == "acme/chat" and "merged into its base" in deployment.warnings[-1]
        with pytest.raises(SetupError, match="would then run on top of it"):
            plan_deployment({"model": model, "lora_sources": ["acme/*"]}, Folder(tmp_path / "project"))
