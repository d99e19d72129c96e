import json
import signal

import pytest

from tests.support import models
from tests.support.models import CHAT, CONTINUE, ENDLESS, HEAL, MIX, assert_greedy
from tests.support.runpod_queue import worker

BAD_JOBS = [{}, {"sampling_params": "x"}, "text", {"prompt": "Hi", "sampling_params": {"top_p": 0}}]
MESSAGES = [{"role": "user", "content": CHAT["prompt"]}]
SAMPLING = {"temperature": 0, "max_tokens": 12}


def check_bad_jobs(queue):
    jobs = [queue.add(job_input) for job_input in BAD_JOBS]
    errors = [queue.result(job)["error"] for job in jobs]
    assert "prompt" in errors[0] and "sampling_params" in errors[1] and "input" in errors[2] and "top_p" in errors[3]
    assert not any("traceback" in error.lower() for error in errors)
    return jobs


class TestSimpleHandler:
    @pytest.fixture(scope="class")
    def server(self):
        with worker() as server:
            yield server
            assert CONTINUE["prompt"] not in server.log

    def test_a_raw_prompt_gives_a_bare_string(self, server):
        sampling = {"max_new_tokens": 12, "temperature": 0, "top_p": 0.9, "top_k": 40}
        job = {"prompt": CONTINUE["prompt"], "sampling_params": sampling}
        assert_greedy(server.queue.run(job | {"repetition_penalty": 1})["output"], CONTINUE)
        assert server.queue.run(job)["output"] == server.queue.run(job | {"repetition_penalty": 1.15})["output"]

    @pytest.mark.small_model
    def test_an_empty_answer_is_a_success(self, server):
        assert server.queue.run(models.already_answered() | {"repetition_penalty": 1}) == {"output": ""}

    def test_other_fields(self, server):
        plain = {"repetition_penalty": 1}
        assert_greedy(server.queue.run(plain | SAMPLING | {"messages": MESSAGES})["output"], CHAT)
        assert_greedy(server.queue.run(plain | MIX | {"prompt": None, "messages": MESSAGES})["output"], CHAT)
        assert server.queue.run(HEAL)["output"].startswith("//")

    @pytest.mark.small_model
    def test_one_chat(self, server):
        output = server.queue.run(models.ONE_CHAT | {"repetition_penalty": 1})["output"]
        models.assert_one_chat_in_json(output["text"], output)

    def test_jobs_run_concurrently_and_can_be_stopped(self, server):
        endless = server.queue.add(ENDLESS)
        assert server.queue.run(CONTINUE)["output"] and not server.queue.results[endless]
        jobs = [server.queue.add(CONTINUE | {"repetition_penalty": 1}) for _ in range(8)]
        server.wait_for(server.queue.jobs.empty)
        server.queue.stops.put(endless)
        for job in jobs:
            assert_greedy(server.queue.result(job)["output"], CONTINUE)
        server.wait_until_idle()

    def test_a_bad_job_fails_once_and_the_next_works(self, server):
        jobs = check_bad_jobs(server.queue)
        assert server.queue.run(CONTINUE)["output"]
        assert all(len(server.queue.results[job]) == 1 for job in jobs)

    def test_sigterm_lets_a_running_job_finish(self, server):
        job = server.queue.add({"prompt": "Count.", "min_tokens": 60, "max_new_tokens": 60})
        server.wait_for(server.queue.jobs.empty)
        server.process.send_signal(signal.SIGTERM)
        assert server.queue.result(job)["output"]
        assert server.process.wait(20) == 0
        server.assert_gone()


class TestWorkerVllm:
    @pytest.fixture(scope="class")
    def server(self):
        variables = {"MODEL_NAME": models.SETTINGS["model"], "MAX_MODEL_LEN": "4096", "QUANTIZATION": "None"}
        with worker("--stream", "--rp_log_level", "WARN", variables=variables, model="") as server:
            yield server

    def test_whole_answers(self, server):
        (chat,) = server.queue.run({"messages": MESSAGES, "sampling_params": SAMPLING})["output"]
        assert_greedy(chat["choices"][0]["message"]["content"], CHAT)
        (raw,) = server.queue.run({"prompt": CONTINUE["prompt"], "sampling_params": SAMPLING})["output"]
        assert_greedy(raw["choices"][0]["text"], CONTINUE)
        (listing,) = server.queue.run({"openai_route": "/v1/models"})["output"]
        assert (listing["data"][0]["id"], listing["data"][0]["max_model_len"]) == (models.SETTINGS["model"], 4096)
        (healed,) = server.queue.run(HEAL)["output"]
        assert healed["choices"][0]["text"].startswith("//")

    @pytest.mark.small_model
    def test_one_chat(self, server):
        models.assert_one_chat_in_openai(*server.queue.run(models.ONE_CHAT)["output"])

    def test_concurrent_streams(self, server):
        body = SAMPLING | {"messages": MESSAGES, "stream": True}
        endless = server.queue.add({"prompt": "Count.", "sampling_params": {"max_tokens": 4000, "ignore_eos": True}})
        inputs = [
            {"openai_route": "/v1/chat/completions", "openai_input": body},
            body,
            body | {"mix_system_prompt": ""},
        ]
        for job in [server.queue.add(job_input) for job_input in inputs]:
            output = server.queue.result(job)["output"]
            assert output == [part["output"] for part in server.queue.streamed[job]]
            *events, done = "".join(output).strip().split("\n\n")
            deltas = [json.loads(event.removeprefix("data: "))["choices"][0]["delta"] for event in events]
            assert done == "data: [DONE]"
            if models.SETTINGS["model"] == models.SMALL:
                assert_greedy("".join(delta.get("content", "") for delta in deltas), CHAT)
        assert not server.queue.results[endless]
        server.queue.stops.put(endless)
        server.wait_until_idle()

    def test_a_bad_job_fails_once_and_the_next_works(self, server):
        jobs = check_bad_jobs(server.queue)
        assert "route" in server.queue.run({"openai_route": "/invocations"})["error"]
        misplaced = {"openai_input": {"messages": MESSAGES}, "stream": True}
        assert server.queue.run(misplaced)["error"] == "stream: belongs inside openai_input"
        templated = {"prompt": "Hi", "system_prompt": "Be", "prompt_template": "{system_prompt}{prompt}"}
        assert server.queue.run(templated | SAMPLING)["output"]
        assert all(len(server.queue.results[job]) == 1 for job in jobs)

    def test_a_dead_engine_fails_the_stream_and_ends_the_worker(self, server):
        job = server.queue.add({"prompt": "Count.", "stream": True, "max_tokens": 4000, "ignore_eos": True})
        server.wait_for(lambda: server.queue.streamed[job])
        server.core.kill()
        assert "SIGKILL" in server.queue.result(job)["error"]
        assert server.process.wait(20) == 1
        server.assert_gone()
