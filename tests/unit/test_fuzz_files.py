"""Nearly valid configs, schemas and predictors. Each is read, or refused with a message."""

import json
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from safetensors.numpy import save_file

from engine import Settings, SetupError
from engine.backend.vllm.grammar_server.rewrite import for_llguidance
from engine.frontends.cog.schema import openapi_schema
from engine.weights import adapters, formats
from tests.support.mutation import mutated, paths, replaced

ADAPTER = {"peft_type": "LORA", "r": 8, "lora_alpha": 16, "target_modules": ["q_proj"], "bias": "none"}
ADAPTER |= {"rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 8}, "init_lora_weights": True, "revision": None}
SCHEME = {"weights": {"num_bits": 4, "type": "int", "actorder": "group"}, "input_activations": None}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "dynamic": {"-:lm_head": {"bits": 8}}}
SHAPE = {"num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
CHECKPOINTS = [
    {"config.json": SHAPE | {"quantization_config": GPTQ, "eos_token_id": [1, 2]}},
    {"config.json": {"text_config": SHAPE}, "quantize_config.json": GPTQ},
    {"config.json": {"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"a": SCHEME}}}},
    {
        "config.json": {},
        "quant_config.json": {"w_bit": 4, "q_group_size": 32, "version": "GEMM"},
        "generation_config.json": {"eos_token_id": 1},
        "model.safetensors.index.json": {"weight_map": {"a": "model.safetensors", "b": "model.safetensors"}},
    },
]
NUMBER = {"type": "integer"}
SCHEMAS = [
    {"properties": {"a": NUMBER, "b": {"format": "uuid4"}}, "required": ["a"], "minProperties": 1, "maxProperties": 1},
    {"propertyNames": {"$ref": "#/$defs/key"}, "$defs": {"key": {"enum": ["a"]}}, "additionalProperties": NUMBER},
    {"allOf": [{"$ref": "#"}, {"propertyNames": {"pattern": "a"}}], "anyOf": [{"items": [NUMBER], "not": {}}]},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzz")
    save_file({"layer.weight": np.zeros(1, np.float32)}, folder / "model.safetensors")
    return folder


@given(mutated(ADAPTER))
@example(ADAPTER | {"rank_pattern": {"a{99999999999}": 4}})
@example(ADAPTER | {"alpha_pattern": {"(" * 5000: 4}})
@example(ADAPTER | {"\ud800": 1})
def test_fuzz_an_adapters_config_is_read_or_refused(folder, config):
    (folder / adapters.CONFIG).write_text(json.dumps(config))
    with suppress(adapters.AdapterError):
        assert 1 <= max(adapters.read_config("mine", folder).ranks) <= adapters.RANK_LIMITS[-1]


def check_checkpoint(folder, files):
    for path in folder.glob("*.json"):
        path.unlink()
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    for device in ("gpu", "cpu"):
        with suppress(SetupError):
            formats.check_runnable(folder, Settings.model_construct(model="mine"), device)
    with suppress(SetupError):
        checkpoint = formats.inspect(folder)
        assert isinstance(checkpoint.format, str) and checkpoint.splits_into(2) in (True, False)
        assert all(isinstance(token, int) for token in checkpoint.end_tokens)


@given(mutated(*CHECKPOINTS))
def test_fuzz_a_checkpoints_configs_are_read_or_refused(folder, files):
    check_checkpoint(folder, files)


@pytest.mark.parametrize("value", [None, "x", pytest.param("x" * 300, id="long"), [[]], {"a": 1}])
def test_fuzz_each_value_of_a_checkpoints_configs_can_be_of_another_kind(folder, value):
    for files in CHECKPOINTS:
        for path in paths(files):
            check_checkpoint(folder, replaced(files, path, value))


@given(mutated(*SCHEMAS, names=["required", "allOf", "format", "$ref", "minProperties", "propertyNames"]))
def test_fuzz_rewriting_a_schema_raises_only_what_the_grammar_server_reports(schema):
    schema = json.loads(json.dumps(schema))  # It is changed in place.
    with suppress(ValueError, TypeError, AttributeError):
        assert "x-guidance" in json.loads(json.dumps(for_llguidance(schema)))


ANNOTATIONS = ["str", "int | None", "None", "list[str]", "list[None]", "list[int | str]", "Optional[Path]", "set", "1"]
LITERALS = ["1", "-1", "-'a'", "-None", "None", "'a'", "b'a'", "'a' 'b'", "[1]", "{'a': 1}", "{**A}", "A", "B", "-1j"]
KEYWORDS = ["default", "choices", "ge", "description", "other"]


@given(st.sampled_from(ANNOTATIONS), st.dictionaries(st.sampled_from(KEYWORDS), st.sampled_from(LITERALS), max_size=2))
@example("None", {"choices": "[1]"})
@example("list[None]", {"choices": "[1]"})
@example("int | None", {"default": "-1j"})
def test_fuzz_a_predictor_gives_a_schema_or_is_refused(folder, annotation, keywords):
    arguments = ", ".join(f"{name}={value}" for name, value in keywords.items())
    path = folder / "predict.py"
    path.write_text(f"A = [1]\nasync def predict(self, one: {annotation} = Input({arguments})): ...")
    try:
        json.dumps(openapi_schema(path))
    except SetupError as error:
        assert "one must use" in str(error)
