import json
import os

import pytest

from engine.request.outputs import TOKEN_FIELDS
from tests.support.models import CHAT, HEAL, MIX, ONE_CHAT, assert_greedy, assert_one_chat_in_json
from tests.support.processes import spout
from tests.support.terminal import Terminal

GREEDY = ("--temperature", "0", "--max-new-tokens", "12")


@pytest.mark.small_model
def test_run_prints_the_answer_alone_and_fits_the_context_to_memory():
    little = '{"kv_cache_memory_bytes": 50000000}'
    done = spout("run", "-", *GREEDY, stdin=f"\ufeff{CHAT['prompt']}\r\n".encode(), engine_args=little)
    assert done.returncode == 0, done.stderr
    assert_greedy(done.stdout, CHAT)
    assert "Memory allows a context of 10" in done.stderr and "not the model's 8192" in done.stderr
    assert "tokens in" in done.stderr.splitlines()[-1] and len(done.stderr.splitlines()) <= 5


@pytest.mark.slow
def test_batch_of_a_file_saved_on_windows(tmp_path):
    lines = [json.dumps(CHAT), "", "  ", "{oops", json.dumps(MIX), json.dumps(HEAL), '{"prompt": "caf\udce9"}']
    path = tmp_path / "batch.jsonl"
    path.write_bytes("\r\n".join(lines).encode("utf-8-sig", "surrogateescape"))
    done = spout("run", "--batch", path)
    chat, broken, mixed, healed, latin = map(json.loads, done.stdout.splitlines())
    assert_greedy(chat["text"], CHAT)
    assert_greedy(mixed["text"], CHAT)
    assert healed["text"].startswith("//")
    assert (broken["line"], latin["line"], done.returncode) == (4, 7, 1)
    assert "not valid JSON" in broken["error"] and "UTF-8" in latin["error"] and "5/5" in done.stderr


@pytest.mark.slow
@pytest.mark.small_model
def test_one_chat_from_flags():
    flags = [
        f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")
        for name, value in ONE_CHAT.items()
    ]
    lines = [json.loads(line) for line in spout("run", *flags).stdout.splitlines()]
    joined = {name: sum((line.get(name, []) for line in lines), []) for name in TOKEN_FIELDS}
    assert_one_chat_in_json("".join(line["text"] for line in lines), lines[-1] | joined)


@pytest.mark.slow
def test_sweep():
    done = spout("run", "Say hello.", "--mix-prompt", CHAT["prompt"], "--mix-alpha=-0.4:1.4:0.2", "--json", *GREEDY)
    answers = [json.loads(line) for line in done.stdout.splitlines()]
    assert [answer["mix_alpha"] for answer in answers] == [-0.4, -0.2, 0, 0.2, 0.4, 0.6, 0.8, 1, 1.2, 1.4]
    assert len({answer["seed"] for answer in answers}) == 1
    assert_greedy(answers[7]["text"], CHAT)


@pytest.mark.slow
@pytest.mark.small_model
def test_chat_remembers_edits_lines_and_survives_ctrl_c():
    with Terminal("chat", "--temperature", "0", "--max-tokens", "30", term="dumb", patience=120) as terminal:
        terminal.expect("Ctrl-D leaves.")
        terminal.prompt()
        terminal.type("Write a very long story about the sea.\r")
        terminal.expect("sea.\n")
        terminal.expect(" ")
        terminal.type("\x03")
        assert len(terminal.prompt().split()) < 12
        terminal.type("/reset\r")
        terminal.prompt()
        history = []
        # Ctrl-A goes to the start of the line.
        for keys, line in (("is Rex.\x01My dog ", "My dog is Rex."), ("What is he called?",) * 2):
            terminal.type(f"{keys}\r")
            terminal.expect("\n")
            answer = terminal.prompt().removesuffix("\n\n")
            history += [{"role": "user", "content": line}]
            assert_greedy(answer, {"messages": history, "max_new_tokens": 30})
            history += [{"role": "assistant", "content": answer}]
        terminal.type("/exit\r")
        assert terminal.wait() == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run"], "prompt: is empty"),
        (["run", "Hi", "--top-p", "0"], "top_p"),
        (["run", "Hi", "--messages", "[oops"], "messages: is not valid JSON"),
        (["run", "Hi", "--mix-prompt", "Ho", "--mix-alpha", "0:1:0"], "START:STOP:STEP"),
        (["run", "--batch", "missing.jsonl"], "missing.jsonl"),
        (["run", "Hi", "--engine-args", "{"], "SPOUT_ENGINE_ARGS"),
        (["run", "--batch", os.devnull], "is empty"),
        (["run", "Hi", "--output", "answer.txt"], "needs --batch"),
        (["run", "Hi", "--messages", "@missing.json"], "messages: can't read missing.json"),
        (["runpod"], "--test_input"),
        (["run", "Hi", "--model", "./nowhere"], "no folder ./nowhere"),
    ],
)
def test_mistakes_get_one_line(arguments, message):
    done = spout(*arguments)
    assert done.returncode and not done.stdout
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_help_does_not_import_the_heavy_libraries():
    done = spout("run", "--help", variables={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert "--max-new-tokens" in done.stdout and "pydantic" in imported
    assert not imported & {"torch", "vllm", "transformers", "numpy"}
