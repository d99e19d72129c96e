"""The RunPod worker on scripted tokens: its limits, worker-vllm's jobs and variables, and the SDK's state."""

import asyncio
import json
import pickle
import signal
import sys

import pytest

from engine import SetupError
from engine.frontends.runpod.variables import REFUSED_VARIABLES, worker_vllm_settings
from engine.frontends.runpod.worker import simple_handler, streaming_handler
from engine.prompt.chat_template import load_template
from tests.support.models import SMALL, smol_tokenizer
from tests.support.runpod_queue import worker
from tests.support.thinking import scripted

SCRIPTED = [sys.executable, "-m", "benchmarks.scripted", "runpod"]
MESSAGES = [{"role": "user", "content": "Hi"}]
PIRATE = {"name": "pirate", "path": "acme/pirate"}


def outputs(engine, job_input):
    async def run():
        return [part async for part in streaming_handler(engine)({"input": job_input})]

    return asyncio.run(run())


@pytest.mark.parametrize("megabytes", [9, 12])
@pytest.mark.parametrize("mode", ["simple", "simple with ids", "whole", "stream"])
def test_a_result_past_ten_megabytes_fails_once(mode, megabytes):
    token = max(smol_tokenizer().get_vocab().items(), key=lambda item: item[0].count("-"))[1]
    each = len(smol_tokenizer().decode([token])) + (mode == "simple with ids") * len(f"{token}, ")
    count = megabytes * 10**6 // each
    job = {"prompt": "Hi", "max_tokens": count}
    backend = scripted("plain", [token] * count)
    with backend.engine() as engine:
        backend.context, backend._sizes = 2 * count, [1000] * count
        if mode.startswith("simple"):
            job |= {"return_token_ids": mode != "simple"}
            parts = [asyncio.run(simple_handler(engine)({"input": job}))]
        else:
            parts = outputs(engine, job | {"stream": mode == "stream"})
    errors = [part["error"] for part in parts if isinstance(part, dict) and "error" in part]
    size = len(json.dumps({"output": parts}))
    if megabytes == 9:
        assert not errors and 0.99 * 9 * 10**6 < size < 10**7
    else:
        assert errors == [parts[-1]["error"]] and "RunPod's limit of 10 MB" in errors[0] and size < 10**7


def test_a_job_may_name_its_method():
    chat = {"route": "/v1/chat/completions", "body": {"messages": MESSAGES}}
    backend = scripted("plain", "Yes<|im_end|>")
    with backend.engine() as engine:
        for method in ("POST", "post", "", None):
            (answer,) = outputs(engine, chat | {"method": method})
            assert answer["choices"][0]["message"]["content"] == "Yes"
        assert outputs(engine, {"route": "/v1/models", "method": "GET"})[0]["data"][0]["id"] == SMALL
        assert outputs(engine, chat | {"method": "DELETE"}) == [{"error": "method: should be GET or POST"}]


@pytest.fixture
def settings(monkeypatch):
    def read(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        return worker_vllm_settings({})

    return read


@pytest.mark.parametrize("modules", [json.dumps([PIRATE]), json.dumps(PIRATE), "pirate=acme/pirate"])
def test_adapters_are_served_beside_our_own(settings, modules):
    assert settings(LORA_MODULES=modules).loras == {"pirate": "acme/pirate"}
    assert settings(SPOUT_LORAS='{"poet": "acme/poet"}').loras == {"pirate": "acme/pirate", "poet": "acme/poet"}


def test_a_template_is_a_file_or_its_text(settings, tmp_path):
    (tmp_path / "chat.jinja").write_text("{{ messages }}")
    assert load_template(settings(CHAT_TEMPLATE=str(tmp_path / "chat.jinja")).template) == "{{ messages }}"
    text = "{% for message in messages %}\n🐕 {{ message.content }}{% endfor %}" * 20
    assert load_template(settings(CUSTOM_CHAT_TEMPLATE=text).template) == text
    assert settings(SPOUT_TEMPLATE="chatml").template == "chatml"


def test_engine_variables_are_vllms_arguments(settings):
    from vllm.engine.arg_utils import AsyncEngineArgs

    from engine.frontends.runpod import variables

    found = settings(
        HF_OVERRIDES='{"rope_theta": 5}',
        KV_CACHE_DTYPE="fp8",
        DISABLE_SLIDING_WINDOW="True",
        SEED="3",
        REASONING_PARSER="qwen3",
        SPOUT_ENGINE_ARGS='{"seed": 4}',
    )
    expected = {"hf_overrides": {"rope_theta": 5}, "kv_cache_dtype": "fp8", "disable_sliding_window": True, "seed": 4}
    assert (found.engine_args, found.reasoning_parser) == (expected, "qwen3")
    arguments = {argument for argument, _ in variables.ENGINE_VARIABLES.values()}
    assert {*arguments, *map(str.lower, variables._ENGINE_ARGUMENTS)} <= AsyncEngineArgs.__dataclass_fields__.keys()


def test_the_defaults_of_runpods_form_change_nothing(settings):
    off = ("SKIP_TOKENIZER_INIT", "DISABLE_SLIDING_WINDOW", "ENABLE_LORA", "ENFORCE_EAGER", "ENABLE_EXPERT_PARALLEL")
    form = dict.fromkeys(off, "false") | dict.fromkeys(("TOKENIZER_MODE", "KV_CACHE_DTYPE", "LORA_DTYPE"), "auto")
    form |= {"MAX_MODEL_LEN": "-1", "PIPELINE_PARALLEL_SIZE": "1", "SEED": "0", "MAX_LORA_RANK": "16"}
    form |= {"RAW_OPENAI_OUTPUT": "true", "OPENAI_RESPONSE_ROLE": "assistant", "QUANTIZATION": "None"}
    form |= {"TOKENIZER_NAME": "acme/model", "TOKENIZER_REVISION": "main", "REASONING_PARSER": ""}
    assert settings(MODEL_NAME="acme/model").model_dump() == settings(**form).model_dump()


@pytest.mark.parametrize("name", REFUSED_VARIABLES)
def test_a_variable_that_cannot_be_honoured_stops_the_start(settings, name):
    with pytest.raises(SetupError, match=f"^{name} .*SPOUT_.*Unset {name} to start"):
        settings(**{name: "other"})


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("LORA_MODULES", value) for value in ("[", "acme/pirate", '[{"name": "a"}]', "[1]", "a=b a=c")),
        ("HF_OVERRIDES", "[]"),
        ("ENFORCE_EAGER", "maybe"),
        ("TENSOR_PARALLEL_SIZE", "two"),
        ("MAX_MODEL_LEN", "long"),
        ("RAW_OPENAI_OUTPUT", "false"),
    ],
)
def test_a_bad_value_is_named(settings, name, value):
    with pytest.raises(SetupError, match=f"^{name}[: ]"):
        settings(**{name: value})


def test_workers_in_one_folder_share_no_state(tmp_path):
    """The SDK tells the queue, with each poll, whether this worker has a job."""
    volume, scratch = tmp_path / "volume", tmp_path / "scratch"
    volume.mkdir()
    scratch.mkdir()
    (volume / ".runpod_jobs.pkl").write_bytes(stale := pickle.dumps({"a killed worker's job"}))
    options = {"command": SCRIPTED, "folder": volume, "variables": {"TMPDIR": str(scratch)}, "shutdown_grace": 0}
    with worker(**options) as busy, worker(**options) as idle:
        busy.queue.add({"prompt": "1", "max_tokens": 10_000})
        busy.wait_for(lambda: any(poll["job_in_progress"] == ["1"] for poll in busy.queue.polls))
        earlier = len(idle.queue.polls)
        idle.wait_for(lambda: len(idle.queue.polls) > earlier + 1)
        assert all(poll["job_in_progress"] == ["0"] for poll in idle.queue.polls)
        assert idle.queue.run({"prompt": "0", "max_tokens": 2}) == {"output": "The keeper"}
        for server in (busy, idle):
            server.process.send_signal(signal.SIGTERM)
        assert [server.process.wait(60) for server in (busy, idle)] == [0, 0]
    assert [path.read_bytes() for path in volume.iterdir()] == [stale] and not list(scratch.glob("spout-*"))
