"""People paste the report of `spout check` into bug reports."""

import json

import pytest

from engine import Settings, SetupError
from engine.backend.protocol import Step
from engine.frontends.cli import check, speed
from tests.support.models import SMALL
from tests.support.thinking import scripted

PRIVATE = {
    "system_prompt": "hush: the launch\nis on Friday",
    "cache_salt": "hush-salt",
    "answer_prefix": "hush-prefix",
    "stop": ["hush-stop"],
    "tools": [{"type": "function", "function": {"name": "hush_tool"}}],
    "api_key": "hush-key",
    "served_name": "hush-product",
    "loras": {"hush-customer": "hush/adapter"},
    "allowed_hosts": ["hush.example"],
    "speculation": "s3://bucket/draft",
    "engine_args": {"hf_token": "hush-token", "model_loader_extra_config": {"key": "hush-nested"}, "max_loras": 3},
}


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    def run(make_engine, **values):
        monkeypatch.setattr(check, "Engine", make_engine)
        monkeypatch.setattr(check, "describe_hardware", dict)
        check.check(Settings(model=SMALL, **values), str(tmp_path / "report.json"))
        text = (tmp_path / "report.json").read_text()
        assert "hush" not in text + capsys.readouterr().out
        return json.loads(text)

    return run


def test_only_numbers_and_listed_names_are_shown_and_errors_quote_nothing_else(report, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_hush")
    (template := tmp_path / "own.jinja").write_text("{{ raise_exception('a hush word for our staff') }}")

    def fail(settings):
        quoted = f"{settings.engine_args['model_loader_extra_config']}, {settings.defaults['system_prompt'][:20]!r}"
        raise SetupError(f"No memory: {quoted}, hf_hush, https://a:hush@b/?hush a hush word for our staff")

    found = report(fail, **PRIVATE, template=str(template), dtype="float32", temperature=0.5)
    settings = found["settings"]
    assert (settings["model"], settings["dtype"], settings["engine_args"]["max_loras"]) == (SMALL, "float32", 3)
    assert (settings["defaults"]["temperature"], settings["defaults"]["system_prompt"]) == (0.5, "(hidden)")
    assert found["checks"]["start"]["error"].startswith("No memory: ")


def test_no_default_reaches_a_probe(report, monkeypatch):
    backend, prompts = scripted("plain", ""), []

    async def echo(params):
        prompts.append(backend.tokenizer.decode(params.sequences[0]))
        yield Step(list(params.sequences[0][-params.max_tokens :]))

    backend.tokens = echo
    monkeypatch.setenv("SPOUT_ANSWER_PREFIX", "hush-prefix")
    monkeypatch.setattr(check, "PROBES", {"streaming": check.PROBES["streaming"]})
    assert "should come" in report(backend.engine)["checks"]["streaming"]["error"]
    assert "hush" not in "".join(prompts)


@pytest.mark.parametrize(
    ("used", "gains", "advice"),
    [
        ("off", (0.98, 2), "set SPOUT_SPECULATION=auto"),
        ("off", (0.98, 1.05), "leave speculation off"),
        ("auto", (1, 2), "keep speculation on (auto)"),
        ("draft_model", (0.7, 1), "set SPOUT_SPECULATION=off"),
        ("off", (0.8, 2), "set SPOUT_SPECULATION=auto only if most answers are JSON or copy a text, and otherwise"),
    ],
)
def test_speculation_is_timed_the_other_way_too(monkeypatch, used, gains, advice):
    plain, drafted, started = {"chat": 10, "json": 10}, {"chat": 10 * gains[0], "json": 10 * gains[1]}, []
    monkeypatch.setattr(speed, "measure_speed", lambda _: drafted if used == "off" else plain)

    def make_engine(settings):
        started.append(settings.speculation)
        return scripted("plain", "").engine(settings)

    found = speed.compare_speculation(make_engine, Settings(model=SMALL), used, plain if used == "off" else drafted)
    assert started == ["auto" if used == "off" else "off"] and found["advice"].startswith(advice)
    assert (found["chat_gain"], found["json_gain"]) == gains
