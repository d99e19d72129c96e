"""Programs written against the first release, commit 79419f5, in the forms that its docs and examples gave.

Don't bring these calls up to date: if one fails, so does someone's program. Each class starts one engine.
"""

import asyncio
import json

import openai
import pytest

from engine import Engine, JobQueue, Request, RequestError, SpoutError
from tests.support import models
from tests.support.models import CHAT, CONTINUE, MULTI_TURN, PERSON_FORMAT, WEATHER, assert_greedy
from tests.support.processes import Server, spout, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.small_model]

SUMMARY = {
    *("finish_reason", "prompt_tokens", "completion_tokens", "seed"),
    *("time_to_first_token", "tokens_per_second", "dropped_messages"),
}
COLOURS = Request(CHAT["prompt"], temperature=0, max_tokens=12)
FLAGS = ("--temperature", "0", "--max-tokens", "12")


class TestPython:
    @pytest.fixture(scope="class")
    def engine(self):
        with Engine(**models.SETTINGS) as engine:
            yield engine

    def test_stream_and_generate(self, engine):
        *earlier, last = chunks = list(engine.stream(COLOURS, interval=0.1))
        assert_greedy("".join(chunk.text for chunk in chunks), CHAT)
        assert all(chunk.text and chunk.summary is None for chunk in earlier)
        assert all(hasattr(last.summary, name) for name in SUMMARY) and not last.tool_calls
        answer = engine.generate("What is the capital of France?")
        assert answer.text and answer.summary.finish_reason in ("stop", "length")

    def test_async(self, engine):
        async def both():
            return "".join([chunk.text async for chunk in engine.stream(COLOURS)]), await engine.agenerate(COLOURS)

        streamed, whole = asyncio.run(both())
        assert_greedy(streamed, CHAT)
        assert whole.text == streamed

    def test_cancelling_and_errors(self, engine):
        engine.stream(Request(**models.ENDLESS)).cancel()
        for _ in engine.stream(Request(**models.ENDLESS)):
            break
        wait_for(lambda: not engine.busy, 10)
        with pytest.raises(RequestError) as caught:
            engine.generate(Request("Hi", top_p=0))
        assert isinstance(caught.value, SpoutError) and caught.value.field == "top_p"
        assert engine.problem is None

    def test_the_jobs_example(self, engine):
        stages, answers = [], {}
        with JobQueue(engine) as jobs:
            for country in ("France", "Japan", "Peru"):
                jobs.enqueue(Request(f"What is the capital of {country}?", temperature=0, max_tokens=10), id=country)
            jobs.enqueue(Request(**models.ENDLESS), id="cancelled").cancel()
            for event in jobs:
                if event.job.id == "France":
                    stages.append(event.stage)
                if event.stage == "done":
                    answers[event.job.id] = event.cancelled or event.error or event.job.text
        assert list(dict.fromkeys(stages)) == ["queued", "prefill", "streaming", "done"]
        assert answers.pop("cancelled") is True and len(answers) == 3
        for country, text in answers.items():
            assert_greedy(text, {"prompt": f"What is the capital of {country}?", "max_new_tokens": 10})

    def test_the_healing_example(self, engine):
        request = Request(
            "The link is http:", prompt_template="{prompt}", token_healing=True, temperature=0, max_tokens=8
        )
        assert engine.generate(request).text.startswith("//")

    def test_the_mixing_example(self, engine):
        scientist, poet = "You are a marine scientist. Give dry facts.", "You are a poet. Answer in rhyming verse."

        def describe(**fields):
            return engine.generate(Request("Describe the sea.", temperature=0, max_tokens=16, **fields)).text

        first, blend, second = (
            describe(system_prompt=scientist, mix_system_prompt=poet, mix_alpha=alpha) for alpha in (0, 0.5, 1)
        )
        assert blend and (first, second) == (describe(system_prompt=scientist), describe(system_prompt=poet))


class TestServe:
    @pytest.fixture(scope="class")
    def server(self):
        with Server("serve", "--port", "0", api_key="KEY") as server:
            server.http.headers["Authorization"] = "Bearer KEY"
            yield server

    @pytest.fixture
    def client(self, server):
        with openai.OpenAI(base_url=f"{server.url}/v1", api_key="KEY") as client:
            yield client

    def test_generate(self, server):
        body = {"prompt": "And of Italy?", "history": [["The capital of France?", "Paris."]], **models.GREEDY}
        as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
        whole = server.http.post("/generate/", content=json.dumps(body), headers=as_curl).json()
        assert whole["response"] and whole.keys() >= SUMMARY
        with server.events("/generate/", body | {"stream": True}) as events:
            pieces = [data for _, data in events]
        assert "".join(piece["response"] for piece in pieces) == whole["response"] and pieces[-1].keys() >= SUMMARY

    def test_status_routes(self, server):
        assert server.http.get("/").json().keys() >= {"model", "max_model_len", "status", "active_requests"}
        assert server.http.get("/health", headers={"Authorization": "none"}).json() == {"status": "ok"}
        assert "vllm:num_requests_running" in server.http.get("/metrics").text
        assert server.http.get("/docs").is_success and "/generate/" in server.http.get("/openapi.json").json()["paths"]

    def test_errors(self, server):
        bad = {"prompt": "Hi", "top_p": 0}
        for response, status, param in (
            (server.http.post("/generate/", json=bad), 422, "top_p"),
            (server.http.post("/v1/completions", json=bad), 400, "top_p"),
            (server.http.get("/", headers={"Authorization": "Bearer wrong"}), 401, None),
            (server.http.get("/nothing"), 404, None),
            (server.http.get("/generate/"), 405, None),
        ):
            error = response.json()["error"]
            assert (response.status_code, error["param"]) == (status, param) and error["message"] and error["type"]

    def test_chat_completions(self, client):
        chat = {"model": client.models.list().data[0].id, "messages": MULTI_TURN["messages"], "temperature": 0}
        whole = client.chat.completions.create(**chat, max_tokens=12, n=2, logprobs=True, top_logprobs=2)
        assert [choice.index for choice in whole.choices] == [0, 1]
        assert_greedy(whole.choices[1].message.content, MULTI_TURN)
        assert len(whole.choices[0].logprobs.content[0].top_logprobs) == 2

        usage = {"stream_options": {"include_usage": True}}
        *chunks, last = client.chat.completions.create(**chat, max_completion_tokens=12, stream=True, **usage)
        assert_greedy("".join(chunk.choices[0].delta.content or "" for chunk in chunks), MULTI_TURN)
        assert last.usage.prompt_tokens == whole.usage.prompt_tokens

    def test_json_and_tools(self, client):
        chat = {"model": models.SMALL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 60, "seed": 1}
        person = client.chat.completions.create(**chat, temperature=0, response_format=PERSON_FORMAT)
        assert json.loads(person.choices[0].message.content).keys() == {"name", "adult"}
        named = {"type": "function", "function": {"name": "weather"}}
        forced = client.chat.completions.create(**chat, temperature=0, tools=[WEATHER], tool_choice=named)
        (call,) = forced.choices[0].message.tool_calls
        assert call.function.name == "weather" and json.loads(call.function.arguments)["city"] in ("Paris", "Oslo")

    def test_completions(self, client):
        def complete(prompt, **fields):
            return client.completions.create(model=models.SMALL, prompt=prompt, temperature=0, **fields)

        prompt = CONTINUE["prompt"]
        assert_greedy(complete(prompt, max_tokens=12).choices[0].text, CONTINUE)
        assert_greedy(complete(models.prompt_ids(CONTINUE), max_tokens=12).choices[0].text, CONTINUE)
        assert complete(prompt, echo=True).choices[0].text.startswith(prompt)
        assert complete(prompt, extra_body={"ignore_eos": True}).usage.completion_tokens == 16
        assert complete("The link is http:", extra_body={"token_healing": True}).choices[0].text.startswith("//")

        (token,) = models.smol_tokenizer().encode(" cat")
        assert complete(prompt, max_tokens=1, logit_bias={str(token): 100}).choices[0].text == " cat"
        stopped = complete(prompt, extra_body={"allowed_token_ids": [token], "stop_token_ids": [token]})
        assert (stopped.choices[0].finish_reason, stopped.usage.completion_tokens) == ("stop", 1)

    def test_run_and_chat(self, server):
        """The command lines are the released ones. SPOUT_URL only spares each of them an engine's start."""

        def output(*arguments, stdin=""):
            done = spout(*arguments, *FLAGS, stdin=stdin.encode(), url=server.url, api_key="KEY")
            assert done.returncode == 0, done.stderr
            return done.stdout

        answer = output("run", CHAT["prompt"])
        assert_greedy(answer, CHAT)
        chunks = list(map(json.loads, output("run", "-", "--json", stdin=f"{CHAT['prompt']}\n").splitlines()))
        assert "".join(chunk["text"] for chunk in chunks) == answer and chunks[-1].keys() >= SUMMARY
        assert output("chat", stdin=f"{CHAT['prompt']}\n/reset\n{CHAT['prompt']}\n/exit\n").count(answer.strip()) == 2


class TestBatch:
    def test_results_on_stdout(self, tmp_path):
        lines = [json.dumps({"prompt": CHAT["prompt"], "id": 7}), "", json.dumps({"prompt": "Hi", "top_p": 0})]
        (tmp_path / "requests.jsonl").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
        done = spout("run", "--batch", tmp_path / "requests.jsonl", *FLAGS)
        answered, failed = map(json.loads, done.stdout.splitlines())
        assert (done.returncode, answered["line"], answered["id"], failed["line"]) == (1, 1, 7, 3)
        assert answered.keys() >= SUMMARY and "top_p" in failed["error"]
        assert_greedy(answered["text"], CHAT)


class TestCog:
    def test_predictions_with_the_released_defaults(self):
        """Replicate's form sends each input that has a default."""
        form = {
            **{"top_p": 0.95, "top_k": 50, "presence_penalty": 0.0, "frequency_penalty": 0.0, "min_tokens": 0},
            **{"min_p": 0.0, "repetition_penalty": 1.0, "mix_alpha": 0.5},
            **{"truncate_history": False, "token_healing": False},
        }
        with Server("cog", "--port", "0") as cog:
            assert_greedy("".join(cog.stream_text(form | CHAT | {"stop": "@@"})), CHAT)
            prediction = cog.predict(form | MULTI_TURN | {"stop_sequences": "@@,##"})
        assert_greedy("".join(prediction["output"]), MULTI_TURN)
        assert prediction["metrics"].keys() >= SUMMARY | {"input_token_count", "output_token_count"}
