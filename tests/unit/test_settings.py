import pytest

from engine import Settings, SetupError
from engine.frontends.listening import bind
from engine.frontends.runpod.inputs import simple_request
from engine.frontends.runpod.variables import worker_vllm_settings


def test_variables_and_their_precedence(monkeypatch):
    for name, value in {"MAX_CONCURRENCY": "", "ENGINE_ARGS": '{"seed": 1}', "MODEL": "a/b", "DTYPE": "half"}.items():
        monkeypatch.setenv(f"SPOUT_{name}", value)
    settings = Settings(dtype="float32")
    assert (settings.max_concurrency, settings.engine_args, settings.dtype) == (64, {"seed": 1}, "float32")
    monkeypatch.setenv("MODEL_NAME", "c/d")
    monkeypatch.setenv("MAX_CONCURRENCY", "3")
    assert (worker_vllm_settings({}).model, worker_vllm_settings({}).max_concurrency) == ("a/b", 3)


@pytest.mark.parametrize("values", [{"max_concurrency": 0}, {"engine_args": "[1]"}, {"colour": 1}])
def test_bad_settings_are_named(values):
    with pytest.raises(SetupError, match=f"^SPOUT_{next(iter(values)).upper()}: "):
        Settings(**values)


@pytest.mark.parametrize(("host", "warns"), [("127.0.0.1", False), ("0.0.0.0", True)])
def test_listening_beyond_loopback_warns(host, warns, caplog):
    bind(host, 0, "Set a key.").close()
    assert ("Set a key." in caplog.text) == warns


def test_runpods_simple_handler_stops_at_chatmls_end():
    request = simple_request({"prompt": "Hi", "stop": "x"}, {})
    assert (request.stop, request.prompt_template, request.repetition_penalty) == (
        ["x", "<|im_end|>"],
        "{prompt}",
        1.15,
    )
