"""`spout init`, with no engine: what it writes, what it refuses, and what it says about a model."""

import ast
import asyncio
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import sys
import tomllib
import zipfile
from functools import cache
from unittest.mock import patch

import jsonschema
import numpy as np
import pytest
import yaml
from huggingface_hub import HfApi
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st
from safetensors.numpy import save

from engine import Settings, SetupError
from engine.frontends.cli.main import build_parser
from engine.frontends.cog import prediction
from engine.frontends.cog.inputs import INPUTS
from engine.frontends.cog.schema import max_concurrency, openapi_schema
from engine.frontends.cog.setup import predictor_settings
from engine.frontends.init import handler, init, project, wheel
from engine.frontends.init.inputs import USUAL, parameter
from engine.frontends.init.literals import cog_literal, python_literal
from engine.frontends.init.requirements import PINS_HEADING
from engine.weights.fetch import prepare
from tests.support.models import ROOT, SHARED, SMALL, WEATHER, prompt_ids
from tests.support.repositories import LLAMA_8B
from tests.support.thinking import scripted

VERSION = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
WHEEL = f"cog_spout-{VERSION}-py3-none-any.whl"
LAYER = "model.layers.0.self_attn.q_proj"
built_wheel = cache(wheel.make_wheel)

pytestmark = pytest.mark.usefixtures("surroundings")


def checkpoint_files(template="{{ messages }}", **config):
    return {
        "config.json": json.dumps(LLAMA_8B | config).encode(),
        "tokenizer.json": b"{}",
        "chat_template.jinja": template.encode(),
        "model.safetensors": save({f"{LAYER}.weight": np.ones((4, 4), "float16")}),
    }


def adapter_files(base, **options):
    config = {"r": 2, "lora_alpha": 2, "target_modules": ["q_proj"], "base_model_name_or_path": str(base)} | options
    matrices = {
        f"{LAYER}.lora_{side}.weight": np.ones(shape, "float32") for side, shape in (("A", (2, 4)), ("B", (4, 2)))
    }
    return {"adapter_config.json": json.dumps(config).encode(), "adapter_model.safetensors": save(matrices)}


def write(folder, files):
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return str(folder)


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def load(folder):
    """The names in a project's predict.py. Here the package is `engine`."""
    with patch.dict(sys.modules, {"spout.frontends.cog.prediction": prediction}):
        return runpy.run_path(folder / "predict.py")


def inputs_of(folder):
    return openapi_schema(folder / "predict.py")["components"]["schemas"]["Input"]["properties"]


def create(folder, model="acme/llama", runpod=False, force=False, **flags):
    assert init({"model": model} | flags, folder, runpod=runpod, force=force) == 0
    return load(folder)["SETTINGS"]


def test_a_project_is_small_and_shows_its_defaults(folder, server, capsys, caplog):
    defaults = {"system_prompt": "Be brief.", "temperature": 0.2, "max_new_tokens": 99, "min_p": 0.05, "stop": ["END"]}
    settings = create(folder, max_model_len=8192, max_concurrency=8, defaults=defaults)
    assert settings == {"model": "acme/llama", "max_model_len": 8192, "max_concurrency": 8}
    assert contents(folder).keys() == {*project.COG_FILES, f"vendor/{WHEEL}"}
    inputs = inputs_of(folder)
    assert list(inputs) == [*USUAL, "min_p"]
    assert {name: inputs[name]["default"] for name in defaults} == defaults
    assert max_concurrency(folder / "predict.py") == 8
    assert len((folder / "predict.py").read_text().splitlines()) < 70
    assert "cog push r8.im/YOU/my-bot\n" in (folder / "README.md").read_text()
    assert server.asked == {"config.json", "chat_template.jinja"}
    printed = capsys.readouterr().out
    assert re.search(r"2 x T4 +8,192", printed) and re.search(r"1 x L4 or A10G +8,192", printed)
    # Published AWQ copies of Llama 3.1 8B have 5.7 GB of weights.
    assert "about 5.3 GiB" in printed and "spout quantize acme/llama OUT" in printed
    assert f"cd '{folder}' && spout cog" in printed and not caplog.text


@pytest.mark.parametrize("on_the_hub", [True, False])
def test_the_form_shows_the_checkpoints_defaults(folder, server, tmp_path, capsys, caplog, on_the_hub):
    tuned = {"temperature": 0.6, "top_k": 20, "min_p": 0.05}
    server.repos["acme/llama"] = files = checkpoint_files() | {"generation_config.json": json.dumps(tuned).encode()}
    model = "acme/llama" if on_the_hub else write(tmp_path / "tuned", files)
    settings = create(folder, model, defaults={"temperature": 0.8})
    assert {name: inputs_of(folder)[name]["default"] for name in tuned} == tuned | {"temperature": 0.8}
    assert "the defaults are top_k 20, min_p 0.05." in capsys.readouterr().out
    # Only the owner's choice counts as the deployment's, so the others follow a retrained checkpoint.
    predict = inspect.unwrap(load(folder)["Predictor"].predict)
    assert Settings(**predictor_settings(predict, settings)).defaults == {"temperature": 0.8}
    if not on_the_hub:
        write(tmp_path / "tuned", {"generation_config.json": b'{"top_k": 40}'})
        init({"model": model}, folder, refresh=True)
        assert "other sampling defaults: top_k 40" in caplog.text


def test_every_input_is_as_in_our_own_predictor(tmp_path):
    lines = "\n".join(map(parameter, INPUTS))
    (tmp_path / "predict.py").write_text(f"async def predict(\n self,\n{lines}\n): ...")
    assert inputs_of(tmp_path) == inputs_of(ROOT)


def test_the_readmes_inputs_can_be_pasted(folder):
    create(folder)
    others = re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    path = folder / "predict.py"
    path.write_text(path.read_text().replace("        self,\n", f"        self,\n{others}"))
    unusable = {"images", "lora", "thinking", "max_thinking_tokens", "include_reasoning"}
    assert inputs_of(folder).keys() == set(INPUTS) - unusable


def test_the_build_is_our_own_with_the_wheel_added(folder):
    create(folder, runpod=True)
    config, ours = (yaml.safe_load((root / "cog.yaml").read_text()) for root in (folder, ROOT))
    assert config == ours | {"build": ours["build"] | {"python_requirements": "requirements.txt"}}
    if (schema := SHARED / "cog/config_schema_v1.0.json").exists():
        jsonschema.validate(config, json.loads(schema.read_text()))
    lines = [line for line in (folder / "requirements.txt").read_text().splitlines() if line and line[0] != "#"]
    assert lines == [f"./vendor/{WHEEL}", *(ROOT / "requirements/gpu.txt").read_text().split()]
    base = re.search(r"FROM .*WORKDIR /src\n", (ROOT / "Dockerfile").read_text(), re.DOTALL)[0]
    assert base in (folder / "Dockerfile").read_text()


def test_a_checkouts_wheel_has_every_file(folder):
    create(folder)
    packed = set(zipfile.ZipFile(folder / "vendor" / WHEEL).namelist())
    sources = [name for name in contents(ROOT / "engine") if "__pycache__" not in name]
    assert {f"spout/{name}" for name in [*sources, "templates/chatml.jinja", "requirements/gpu.txt"]} <= packed


AWKWARD = ['"', "'", '"""', "'''", "\\", "\\n", "\n", "\r", "\t", "\0", "\f", "\u2028", "\ufeff", "{", "}", "{{ x }}"]
AWKWARD += [
    "{prompt}",
    "{% if %}",
    "#",
    ": ",
    "$HOME",
    "%s",
    "🐕",
    "👩‍🔬",
    "é",
    " ",
    "word",
    "a long run of words " * 3,
]
TEXTS = st.lists(st.sampled_from(AWKWARD) | st.characters(codec="utf-8"), min_size=1, max_size=8).map("".join)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | TEXTS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TEXTS, inner, max_size=4),
)


@seed(1)
@given(VALUES)
def test_python_reads_each_literal_as_its_value(value):
    for source in filter(None, (python_literal(value), cog_literal(value))):
        assert json.dumps(ast.literal_eval(source.encode().decode())) == json.dumps(value)


@pytest.mark.parametrize("text", ['Say "hi".', 'It\'s "fine"', 'Two\n"lines" {x} 🐕', r"\d+ in C:\new", 'a\n"""'])
def test_an_ordinary_text_is_shown_in_the_form(folder, text):
    create(folder, defaults={"system_prompt": text})
    assert inputs_of(folder)["system_prompt"]["default"] == text


def set_up_on(backend, folder):
    names = load(folder)
    names["SETTINGS"]["make_engine"] = backend.engine
    predictor = names["Predictor"]()
    predictor.setup()
    return predictor


def test_any_system_prompt_reaches_the_model_exactly(folder, monkeypatch, caplog):
    """Both from a caller who omits it, and from the form, which sends every default as Cog read it."""
    model = write(folder / "model", checkpoint_files())
    monkeypatch.setattr(prediction, "on_cancel", lambda _: None)
    monkeypatch.setattr("engine.frontends.cog.setup.keep_early_cancels", lambda: None)
    monkeypatch.setenv("SPOUT_LOG", "off")

    @seed(2)
    @settings(max_examples=settings().max_examples // 8)  # Each example starts an engine.
    @given(TEXTS, TEXTS.map(lambda text: text[:60]))
    @example('You are "Rex".\r\nWrite {"a": "\\n"} in C:\\new, \'\'\' and """ 🐕\\', "\n\n")
    def check(text, stop):
        create(folder, model, force=True, defaults={"system_prompt": text, "stop": [stop]})
        form = {name: schema["default"] for name, schema in inputs_of(folder).items()}
        assert form["system_prompt"] in (text, None) and form["stop"] in ([stop], None)
        predictor = set_up_on(backend, folder)
        with predictor.engine:
            for sent in ({}, {name: value for name, value in form.items() if value is not None}):
                with pytest.raises(StopIteration) as returned:
                    predictor.predict(**sent | {"prompt": "Hi"}).send(None)
                list(returned.value.value)
                assert backend.calls[-1].sequences == [prompt_ids({"system_prompt": text, "prompt": "Hi"})]
                assert backend.calls[-1].request.stop == [stop]

    backend = scripted("plain", "Yes<|im_end|>")
    check()
    assert "decodes no escape" not in caplog.text


def test_a_schema_keeps_its_order_and_a_large_seed_its_digits(folder):
    defaults = {"tools": [WEATHER], "seed": 2**62 + 1, "logit_bias": {"5": -1.5}, "thinking": False}
    settings = create(folder, defaults=defaults)
    assert json.dumps(settings["tools"]) == json.dumps([WEATHER]) and settings["seed"] == 2**62 + 1
    assert [inputs_of(folder)[name]["default"] for name in defaults] == [None, None, {"5": -1.5}, False]


@pytest.mark.parametrize(
    ("files", "flags", "added"),
    [
        (checkpoint_files(vision_config={}), {}, ["images"]),
        (checkpoint_files("{% if enable_thinking %}<think>{% endif %}"), {}, ["thinking"]),
        (checkpoint_files("<think>"), {"reasoning_parser": "none"}, []),
        (checkpoint_files(), {"lora_sources": "acme/*"}, ["lora"]),
    ],
)
def test_only_inputs_that_the_model_can_use_are_offered(folder, server, files, flags, added):
    server.repos["acme/llama"] = files
    create(folder, **flags)
    assert list(inputs_of(folder)) == [*USUAL, *added]


def test_nothing_is_overwritten_without_force(folder, tmp_path):
    write(folder, {"README.md": b"Mine", "notes.txt": b"Mine"})
    write(tmp_path, {"elsewhere": b"Mine"})
    (folder / "cog.yaml").symlink_to(tmp_path / "elsewhere")
    before = contents(folder)
    with pytest.raises(SetupError, match="already has cog.yaml, README.md. To overwrite, add --force"):
        create(folder)
    assert contents(folder) == before
    create(folder, force=True)
    assert [path.read_text() for path in (folder / "notes.txt", tmp_path / "elsewhere")] == ["Mine"] * 2
    assert (folder / "README.md").read_text().startswith("# my-bot")


def test_no_secret_is_written(folder, caplog):
    arguments = {"hf_token": "hf_othersecret", "enforce_eager": True}
    settings = create(folder, runpod=True, api_key="sk-verysecret", engine_args=json.dumps(arguments))
    assert settings == {"model": "acme/llama", "engine_args": {"enforce_eager": True}}
    written = b"".join(contents(folder).values()) + caplog.text.encode()
    assert not any(secret in written for secret in (b"verysecret", b"hf_testsecret", b"othersecret"))
    assert "--api-key is not written" in caplog.text and "hf_token in --engine-args" in caplog.text


def test_variables_count_and_are_named(folder, monkeypatch, caplog):
    for name, value in {"DTYPE": "float16", "TOP_K": "7", "API_KEY": "sk-verysecret", "CACHE_DIR": "/cache"}.items():
        monkeypatch.setenv(f"SPOUT_{name}", value)
    assert create(folder) == {"model": "acme/llama", "dtype": "float16"}
    assert inputs_of(folder)["top_k"]["default"] == 7
    assert caplog.messages == [
        "Warning: These variables are set, and count where no flag was given: SPOUT_DTYPE, SPOUT_TOP_K."
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"model": None}, "Name the project's model with --model"),
        ({"model": "acme/misspelt"}, "neither a folder nor a model that the Hub offers"),
        ({"model": "not a name"}, "neither a folder nor a model that the Hub offers"),
        ({"model": "./missing"}, "There is no folder ./missing"),
        ({"model": "notes.txt"}, "notes.txt is a file"),
        ({"model": "acme/pickled"}, "only pickled weights"),
        ({"model": "acme/three-bit"}, "vLLM reads AWQ only at 4 bits"),
        ({"model": "acme/orphan"}, "base of acme/orphan can't be used; --base-model.*no folder /trainer/base"),
        ({"revision": "no-such"}, "has no revision no-such"),
        ({"base_model": "acme/llama"}, "is not an adapter"),
        ({"loras": {"a": "acme/llama"}}, "has no adapter_config.json"),
        ({"loras": {"a": "acme/dora"}}, "uses DoRA"),
        ({"defaults": {"lora": "pirate"}}, "--lora: pirate is neither"),
        ({"defaults": {"temperature": 9}}, "TEMPERATURE: should be less than or equal to 2"),
        ({"defaults": {"system_prompt": "Use hf_testsecret."}}, "--system-prompt holds your HF_TOKEN"),
        ({"template": "chatlm"}, "--template: chatlm is neither one of chatml"),
        ({"engine_args": {"tokenizer": "./notes.txt"}}, "names ./notes.txt, which the image won't have"),
    ],
)
def test_a_refusal_names_its_cause_and_writes_nothing(folder, server, tmp_path, flags, message):
    write(tmp_path, {"notes.txt": b""})
    server.repos |= {
        "acme/pickled": {"config.json": b"{}", "pytorch_model.bin": b"pickle"},
        "acme/three-bit": checkpoint_files(quantization_config={"quant_method": "awq", "bits": 3}),
        "acme/orphan": adapter_files("/trainer/base"),
        "acme/dora": adapter_files("acme/llama", use_dora=True),
    }
    with pytest.raises(SetupError, match=message):
        create(folder, **flags)
    assert not folder.exists()


def test_a_folder_that_cannot_be_written(tmp_path, monkeypatch):
    write(tmp_path, {"file": b""})
    for name, message in (("file", "is a file. Name a folder"), ("file/bot", "Could not write the project")):
        with pytest.raises(SetupError, match=message):
            create(tmp_path / name)
    full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    with pytest.raises(SetupError, match="lacks .* for a copy of the weights"):
        create(tmp_path / "bot", write(tmp_path / "model", checkpoint_files()))
    assert not (tmp_path / "bot").exists()


def test_local_files_move_with_the_project(folder, tmp_path, monkeypatch):
    litter = {"optimizer.pt": b"", "trainer_state.json": b"", "checkpoint-1/config.json": b"", ".env": b""}
    base = write(tmp_path / "trainer/base", checkpoint_files() | litter)
    tuned, other = (write(tmp_path / f"trainer/{run}/final", adapter_files(base) | litter) for run in "ab")
    write(tmp_path / "trainer", {"my chat.jinja": b"{{ messages }}"})
    create(folder, tuned, loras={"pirate": other}, template="trainer/my chat.jinja")
    assert contents(folder / "weights/base") == checkpoint_files()
    shutil.rmtree(tmp_path / "trainer")
    monkeypatch.chdir(image := folder.rename(tmp_path / "src"))
    settings = Settings(**load(image)["SETTINGS"])
    prepared = prepare(settings)
    assert (prepared.folder, prepared.default_adapter.folder) == (image / "weights/base", image / "weights/final")
    assert prepared.adapters["pirate"].folder == image / "weights/other-final"
    assert (image / settings.template).read_text() == "{{ messages }}"
    assert str(tmp_path) not in (image / "predict.py").read_text() + (image / "README.md").read_text()


def test_weights_in_the_project_stay_unless_they_link_out_of_it(folder, tmp_path):
    model = write(folder / "weights/mine", checkpoint_files())
    assert create(folder, model, cache_dir=folder / "cache") == {"model": "./weights/mine", "cache_dir": "./cache"}
    weights = folder / "weights/mine/model.safetensors"
    weights.symlink_to(weights.rename(tmp_path / "blob"))
    assert create(folder, model, force=True) == {"model": "./weights/other-mine"}
    assert weights.is_symlink() and not (folder / "weights/other-mine/model.safetensors").is_symlink()


def test_a_link_to_weights_is_not_written_through(folder, tmp_path):
    model = write(tmp_path / "data/model", checkpoint_files() | {"notes.txt": b"Mine"})
    folder.mkdir()
    (folder / "weights").symlink_to(tmp_path / "data")
    with pytest.raises(SetupError, match="weights is a link out of the project"):
        create(folder, folder / "weights/model", force=True)
    (folder / "weights").unlink()
    (folder / "weights").mkdir()
    (folder / "weights/model").symlink_to(model)
    assert create(folder, folder / "weights/model") == {"model": "./weights/other-model"}
    assert (tmp_path / "data/model/notes.txt").read_text() == "Mine"


def test_force_leaves_no_shard_of_an_earlier_copy(folder, tmp_path):
    write(folder / "weights/model", {"old.safetensors": b""})
    model = write(tmp_path / "model", checkpoint_files())
    with pytest.raises(SetupError, match="already has weights/model"):
        create(folder, model)
    create(folder, model, force=True)
    assert contents(folder / "weights/model") == checkpoint_files()


def test_hub_adapters_stay_on_the_hub_and_the_readme_bakes_them_in(folder, server, capsys, monkeypatch):
    server.repos["acme/tuned"] = server.repos["acme/pirate"] = adapter_files("acme/llama")
    flags = {"model": "acme/tuned", "loras": {"it's": "acme/pirate@v2"}}
    assert create(folder, **flags) == flags
    assert "15.0 GiB" in capsys.readouterr().out and not any("safetensors" in name for name in server.asked)
    (command,) = re.findall(r"^spout (fetch .*)", (folder / "README.md").read_text(), re.MULTILINE)
    arguments = build_parser().parse_args(shlex.split(command))
    server.listed_sizes = {}
    monkeypatch.chdir(folder)
    prepare(Settings(model=arguments.model, loras=arguments.loras, cache_dir=arguments.cache_dir))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert prepare(Settings(**flags, cache_dir="./models")).adapters.keys() == {"acme/tuned", "it's"}


@pytest.mark.parametrize(
    ("model", "config", "flags", "warning"),
    [
        ("acme/gated", {}, {}, "acme/gated is gated, and no token is written"),
        ("acme/llama", {"architectures": ["NewForCausalLM"], "auto_map": {}}, {}, "doesn't list.*--trust-remote-code"),
        ("acme/llama", {"architectures": ["MPTForCausalLM"]}, {}, "no longer supports"),
        ("acme/llama", {"architectures": ["BertModel"]}, {}, "not one that generates text"),
        ("acme/llama", {}, {"max_model_len": 200_000}, "above the model's own 131,072"),
        ("acme/llama", {}, {"engine_args": {"gpu_memory_utilization": 0.01}}, "No listed GPU holds it"),
        ("acme/llama", {}, {"cache_dir": "/elsewhere"}, "--cache-dir is not written"),
    ],
)
def test_a_warning_comes_before_the_build(folder, server, caplog, model, config, flags, warning):
    server.repos[model] = checkpoint_files(**config)
    assert create(folder, model, **flags)["model"] == model
    assert re.search(warning, caplog.text)


def test_a_gated_model_is_read_with_a_token_and_still_gets_its_warning(folder, monkeypatch, capsys, caplog):
    listing = HfApi().model_info("acme/llama")
    listing.gated = "manual"
    monkeypatch.setattr(HfApi, "model_info", lambda *_, **__: listing)
    create(folder)
    assert "15.0 GiB" in capsys.readouterr().out and "acme/llama is gated" in caplog.text
    assert "Keep that image private" in (folder / "README.md").read_text()


def test_offline_it_reads_the_cache_or_says_that_it_could_not(folder, monkeypatch, capsys, caplog):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert create(folder, SMALL) == {"model": SMALL}
    assert "0.3 GiB" in capsys.readouterr().out and not caplog.text and not (folder / "weights").exists()
    create(folder, force=True)
    assert "acme/llama was not checked, as HF_HUB_OFFLINE is set" in caplog.text
    assert "images: list[cog.Path]" in (folder / "README.md").read_text()


def test_a_plugin_that_the_weights_need_is_required(folder, server):
    server.repos["acme/llama"] = checkpoint_files(quantization_config={"load_in_4bit": True})
    create(folder)
    assert "\nvllm-bnb-plugin" in (folder / "requirements.txt").read_text().partition(PINS_HEADING)[0]


def test_the_runpod_handler_has_the_predictors_settings(folder, monkeypatch):
    create(folder, runpod=True, dtype="float16", defaults={"system_prompt": "a\\\nb", "temperature": 0.1, "top_k": 3})
    monkeypatch.setenv("SPOUT_TOP_K", "4")
    monkeypatch.setenv("SPOUT_DTYPE", "bfloat16")
    monkeypatch.setattr(sys, "argv", ["handler.py", "--stream", "--rp_serve_api"])
    names = load(folder)
    with patch.object(handler, "work", return_value=0) as work, pytest.raises(SystemExit, match="^0$"):
        handler.run_worker(names["Predictor"], names["SETTINGS"])
    defaults = {"system_prompt": "a\\\nb", "temperature": 0.1, "top_k": 4}
    work.assert_called_once_with(
        {"model": "acme/llama", "dtype": "bfloat16", "defaults": defaults}, True, ["--rp_serve_api"], route={}
    )
    assert os.getcwd() == str(folder)


def test_the_runpod_handler_leaves_root_with_the_projects_settings(folder, tmp_path, monkeypatch):
    create(folder, runpod=True, cache_dir=folder / "models")
    monkeypatch.setattr(sys, "argv", ["handler.py"])
    names = load(folder)
    with patch.object(handler, "leave_root", side_effect=SystemExit) as leave_root, pytest.raises(SystemExit):
        handler.run_worker(names["Predictor"], names["SETTINGS"])
    settings, started_in = leave_root.call_args.args
    assert (settings.hub_cache, started_in) == (folder / "models", str(tmp_path))


def test_the_docs_settings_reach_the_engine_from_the_checkouts_predictor(folder, monkeypatch):
    (example,) = re.findall(r"```python\n(SETTINGS.*?)```", (ROOT / "docs/ship.md").read_text(), re.DOTALL)
    source, count = re.subn(r"(?m)^SETTINGS.*\n", lambda _: example, (ROOT / "predict.py").read_text())
    write(folder, {"predict.py": source.encode()})
    assert count == 1 and inputs_of(folder) == inputs_of(ROOT)
    monkeypatch.setattr("engine.frontends.cog.setup.keep_early_cancels", lambda: None)
    backend = scripted("plain", "Arr<|im_end|>")
    predictor = set_up_on(backend, folder)
    with predictor.engine as engine:
        assert engine.settings.engine_args == {"enforce_eager": True}
        assert engine.settings.defaults["system_prompt"] == "You are a pirate. Say 'Arr' often."


def test_the_docs_predictor_builds_its_own_prompt_and_changes_the_answer(folder, monkeypatch):
    create(folder)
    (method,) = re.findall(r"```python\n( +async def predict.*?)```", (ROOT / "docs/ship.md").read_text(), re.DOTALL)
    head = (folder / "predict.py").read_text().partition("    async def predict")[0]
    (folder / "predict.py").write_text(head + method)
    assert list(inputs_of(folder)) == ["text", "language", "shout", "max_new_tokens"]
    monkeypatch.setattr("engine.frontends.cog.setup.keep_early_cancels", lambda: None)
    backend = scripted("plain", "Hallo<|im_end|>")
    predictor = set_up_on(backend, folder)
    with predictor.engine:
        assert "".join(asyncio.run(predictor.predict(text="Hello", language="German", shout=True))) == "HALLO"
    assert backend.calls[-1].sequences == [prompt_ids({"prompt": "Translate into German:\n\nHello"})]


def test_nothing_suggests_an_environment_that_cog_cannot_build(folder):
    """Cog writes each entry into an ENV line as it stands."""
    create(folder, runpod=True, engine_args={"enforce_eager": True}, defaults={"system_prompt": "Be brief."})
    pages = [*ROOT.glob("docs/*.md"), ROOT / "README.md", folder / "README.md"]
    blocks = [block for page in pages for block in re.findall(r"```ya?ml\n(.*?)```", page.read_text(), re.DOTALL)]
    for text in [*blocks, *(path.read_text() for path in (*ROOT.glob("cog*.yaml"), folder / "cog.yaml"))]:
        for config in yaml.safe_load_all(text):
            assert all(re.fullmatch(r"\w+=[\w./:@,-]*", entry) for entry in config.get("environment", ())), text


def edited(tmp_path, parameters):
    (tmp_path / "predict.py").write_text(f"TONES = ['dry', 'warm']\nasync def predict(self, {parameters}): ...")
    return openapi_schema(tmp_path / "predict.py")["components"]["schemas"]


def test_the_schema_takes_an_owners_edits(tmp_path, caplog):
    schemas = edited(
        tmp_path,
        "topic: str, name: str = Input(max_length=9), count: int = 3, tone: str = Input(default='dry', choices=TONES), "
        r"note: Optional[str] = Input(default='a\nb')",
    )
    inputs = schemas["Input"]["properties"]
    assert schemas["Input"]["required"] == ["topic", "name"] and schemas["tone"]["enum"] == ["dry", "warm"]
    assert (inputs["name"]["maxLength"], inputs["count"]["default"], inputs["note"]["default"]) == (9, 3, r"a\nb")
    assert "line 2: Cog decodes no escape" in caplog.text


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("a: str = Input(default=f'{1}')", "a must use plain types and literals: Cog can't read f'{1}'"),
        ("a: str = Input('text')", "only its keywords"),
        ("a: str | int = Input(ge=1)", "no limits or choices on a union"),
        ("a=1", "it needs a type"),
        ("a: str = Input(", "is not valid Python"),
    ],
)
def test_an_edit_that_cog_would_drop_is_refused(tmp_path, parameters, message):
    with pytest.raises(SetupError, match=re.escape(message)):
        edited(tmp_path, parameters)
