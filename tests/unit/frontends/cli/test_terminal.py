"""`run` and `chat` as real processes, on pipes and on a pseudo-terminal, with a scripted model behind `--url`."""

import asyncio
import json
import subprocess

import pytest

from engine import RequestError
from engine.backend.protocol import Step
from engine.frontends.terminal.conversation import Conversation
from tests.support.pictures import disc
from tests.support.processes import SPOUT, environment, spout, wait_for
from tests.support.terminal import Terminal, serving
from tests.support.thinking import model_of, scripted

NOTICE = "stdin was not read"
LINES = "one\n\n\ttwo\n// three"


@pytest.fixture
def backend():
    return scripted("plain", "First.<|im_end|>", "Second.<|im_end|>", "Third.<|im_end|>")


@pytest.fixture
def engine(backend):
    with backend.engine() as engine:
        yield engine


@pytest.fixture
def url(engine):
    with serving(engine) as url:
        yield url


def turns(call):
    return [message.content for message in call.request.messages]


@pytest.mark.parametrize("arguments", [["Which?", "-"], ["Which?", "--seed", "1", "-"], ["--prompt", "Which?", "-"]])
def test_a_dash_joins_stdin_to_the_prompt(url, backend, arguments):
    done = spout("run", *arguments, stdin=b"\xef\xbb\xbfA pear.\r\n", url=url)
    assert done.stdout == "First." and NOTICE not in done.stderr
    assert backend.calls[0].request.prompt == "Which?\n\nA pear."


def test_unread_stdin_gets_a_notice_and_is_left_alone(url, backend, tmp_path):
    assert spout("run", "Which?", stdin=b"A pear.\n", url=url).stderr.count(NOTICE) == 1
    assert backend.calls[0].request.prompt == "Which?"
    assert NOTICE not in spout("run", "Which?", url=url).stderr
    (path := tmp_path / "lines").write_text("next\n")
    with path.open() as file:
        done = subprocess.run([*SPOUT, "run", "Hi"], stdin=file, capture_output=True, env=environment(url=url))
        assert NOTICE.encode() in done.stderr and file.read() == "next\n"


def test_stdin_that_stays_open_is_not_waited_for_and_late_input_is_noticed(url, backend):
    async def tokens(params):
        process.stdin.write(b"late")
        process.stdin.flush()
        yield Step(list(params.end_tokens)[:1])

    backend.tokens = tokens
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*SPOUT, "run", "Hi"], env=environment(url=url), **pipes) as process:
        assert process.wait(60) == 0 and NOTICE in process.stderr.read().decode()


@pytest.mark.parametrize("term", ["xterm", "dumb"])
def test_a_paste_is_one_turn(url, backend, term):
    long = "\n".join(f"line {number:02}" for number in range(300))  # The editor reads 1,024 bytes at a time.
    pastes = [
        (f"\x1b[200~{LINES}\x1b[201~\r".replace("\n", "\r"), LINES),
        (f"{LINES}\n".replace("\n", "\r"), LINES),
        (f"{LINES}\n".replace("\n", "\r\n"), LINES),
        (f"{long}\n", long),
        ("/reset\rone\r/reset\r", "one"),
        ("one\x1b\rtwo\r", "one\ntwo"),
    ]
    with Terminal("chat", url=url, term=term) as terminal:
        terminal.expect("leaves.")
        for count, (keys, text) in enumerate(pastes, 1):
            terminal.prompt()
            terminal.type(keys)
            terminal.expect(".\n\n")
            assert len(backend.calls) == count and turns(backend.calls[-1])[-1] == text
            if keys.endswith("/reset\r"):
                terminal.expect("/reset")


def test_history_and_commands(url, backend, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with Terminal("chat", url=url) as terminal:
        terminal.prompt()
        assert "nothing has been asked" in terminal.enter("/retry\r")
        assert "Alt-Enter" in terminal.enter("/help\r") and "is not a command" in terminal.enter("/hlep\r")
        terminal.enter("/system Be brief.\r")
        terminal.enter("forget this\x03")
        assert "First." in terminal.enter("/etc/hosts is what?\r") and "Second." in terminal.enter("/retry\r")
        terminal.type("\x1b[A\x1b[A")
        terminal.expect("what?")
        terminal.enter("\r")
        assert turns(backend.calls[-1]) == ["/etc/hosts is what?", "Second.", "/etc/hosts is what?"]
        terminal.enter("/reset\r")
        terminal.type("\x12etc")  # Ctrl-R searches, and its Enter only takes the match.
        terminal.expect("what?")
        terminal.enter("\r\r")
        assert turns(backend.calls[-1]) == ["/etc/hosts is what?"] and len(backend.calls) == 4
        assert {call.request.system_prompt for call in backend.calls} == {"Be brief."}
        terminal.type("\x04")
        assert terminal.wait() == 0
    assert not list(tmp_path.iterdir())


def test_a_history_file_and_answers_sent_to_a_file(url, backend, tmp_path):
    history, log = tmp_path / "history", tmp_path / "log"
    for keys in ("Hello there\r", "\x1b[A"):
        with log.open("a") as file, Terminal("chat", "--history", history, url=url, stdout=file) as terminal:
            terminal.prompt()
            terminal.type(keys)
            terminal.expect("there")
            terminal.enter("" if keys.endswith("\r") else "\r")
    assert list(map(turns, backend.calls)) == [["Hello there"]] * 2
    assert log.read_text() == "First.\n\nSecond.\n\n" and history.stat().st_mode & 0o777 == 0o600


def test_ctrl_c_frees_the_server_and_a_failure_keeps_the_conversation(url, engine, backend):
    async def endless(params):
        try:
            yield Step(model_of("plain").prompter.encode_continuation("Once"))
            await asyncio.Event().wait()
        finally:
            del backend.tokens

    backend.tokens = endless
    with Terminal("chat", url=url) as terminal:
        terminal.prompt()
        terminal.type("A story\r")
        terminal.expect("Once")
        terminal.enter("\x03")
        wait_for(lambda: not engine.active_requests)
        engine.problem = "The core died."
        assert "The core died. /retry" in terminal.enter("Go on\r")
        engine.problem = None
        assert "First." in terminal.enter("/retry\r")
        assert turns(backend.calls[-1]) == ["A story", "Once", "Go on"]


@pytest.mark.parametrize("arguments", [[], ["--mix-prompt", "Ho", "--mix-alpha", "0:1:1"]], ids=["run", "sweep"])
def test_an_answer_cannot_command_the_terminal(url, backend, arguments):
    answer = "a\x1b[2Jb\x07\x9bc\rd"
    backend.script(answer + "<|im_end|>")
    with Terminal("run", "Hi", *arguments, url=url) as terminal:
        assert r"a\x1b[2Jb\x07\x9bcd" in terminal.expect("seed")
    assert arguments or spout("run", "Hi", url=url).stdout == answer


def test_a_saved_chat_goes_on(url, backend, tmp_path):
    path = tmp_path / "my chat.json"
    script = f'/system Sei kühl.\r\nHi\r\ncaf\udce9\n/save "{path}"\n/unknown\n/save {path}\n/save\n/exit\nUnsent\n'
    done = spout("chat", stdin=script.encode(errors="surrogateescape"), url=url)
    assert (done.returncode, done.stdout) == (0, "First.\n\nSecond.\n\n")
    assert all(text in done.stderr for text in ("not valid Unicode", "Saved 3", "already there", "needs a file"))
    spout("chat", "--messages", f"@{path}", stdin=f"/unknown\n/save! {path}\n".encode(), url=url)
    assert backend.calls[-1].sequences == backend.calls[-2].sequences
    assert [message["content"] for message in json.loads(path.read_text())] == [
        *("Sei kühl.", "Hi", "First.", "/unknown", "Third.")
    ]
    assert list(tmp_path.iterdir()) == [path]


def test_saving_to_a_bad_place(tmp_path):
    conversation = Conversation({"system_prompt": "Be brief."}, {})
    with pytest.raises(RequestError, match="No such file"):
        conversation.save(f"{tmp_path}/missing/chat.json", overwrite=False)
    with pytest.raises(RequestError, match="is a folder"):
        conversation.save(str(tmp_path), overwrite=True)


def test_a_new_system_prompt_replaces_a_loaded_one():
    opening = [{"role": "system", "content": "Old."}, {"role": "user", "content": "Hi"}]
    conversation = Conversation({"messages": opening}, {"system_prompt": "Default."})
    assert conversation.system_prompt == "Old." and conversation.retry().system_prompt is None
    for text in ("New.", ""):
        conversation.set_system_prompt(text)
        conversation.reset()
        request = conversation.retry()
        assert (request.system_prompt, [message.role for message in request.messages]) == (text, ["user"])


def test_images_go_with_the_first_turn_or_with_each_line_of_a_template(tmp_path):
    (path := tmp_path / "red.png").write_bytes(disc("red"))
    conversation = Conversation({"images": [path]}, {})
    conversation.ask("What?")
    conversation.answer("Red.")
    assert [len(message.image_urls) for message in conversation.ask("Sure?").messages] == [1, 0, 0]
    conversation = Conversation({"images": [path]}, {"prompt_template": "Q: {prompt}"})
    request = conversation.ask("What?")
    assert (request.prompt, request.messages, len(request.images)) == ("What?", None, 1)
    with pytest.raises(RequestError, match="would be lost"):
        Conversation({"prompt_template": "Q: {prompt}"}, {}).set_system_prompt("Be brief.")
