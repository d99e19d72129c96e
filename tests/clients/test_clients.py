"""Clients that are too heavy for the usual suite. They get an environment of their own, and no network."""

import json
from pathlib import Path

import pytest

from tests.support import models
from tests.support.processes import Server

pytestmark = [pytest.mark.clients, pytest.mark.small_model]
QUESTIONS = [
    ("The capital of France is", ["Paris", "a large fish", "Köln"]),
    ("Two plus two makes", ["four", "twenty-seven apples", "🦩"]),
    ("Water freezes when it gets", ["cold", "very, very hot", "to the station"]),
]


@pytest.fixture(scope="module")
def url():
    with Server("serve", "--port", "0") as server:
        yield f"{server.url}/v1"


@pytest.mark.parametrize("client", ["litellm", "langchain", "llamaindex"])
def test_three_turns(python, url, client):
    output = python(Path(__file__).with_name("chats.py"), f"with_{client}", url, models.SMALL, "none")
    assert json.loads(output.splitlines()[-1]) == {"city": "Paris"}


def test_lm_evaluation_harness_gets_transformers_loglikelihoods(python, url, tmp_path):
    data = tmp_path / "questions.jsonl"
    data.write_text(
        "\n".join(json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS)
    )
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}],
    }
    (tmp_path / "local.yaml").write_text(json.dumps(task))
    model = f"model={models.SMALL},base_url={url}/completions,tokenizer={models.small_folder()}"
    flags = ["--model", "local-completions", "--model_args", model, "--batch_size", "4", "--tasks", "local"]
    python(
        "-m",
        "lm_eval",
        *flags,
        "--include_path",
        tmp_path,
        "--output_path",
        tmp_path,
        "--log_samples",
        HF_HOME=str(tmp_path),
    )

    (samples,) = tmp_path.glob("*/samples_*.jsonl")
    encode, errors = models.smol_tokenizer().encode, []
    for sample in map(json.loads, samples.read_text().splitlines()):
        question = sample["doc"]["question"]
        for choice, (likelihood, _) in zip(sample["doc"]["choices"], sample["filtered_resps"], strict=True):
            own = models.reference_logprobs(encode(f"{question} {choice}"))[1]
            errors.append(abs(float(likelihood) - own[len(encode(question)) - 1 :].sum().item()))
    print(f"The largest error in a log-likelihood is {max(errors):.6f}.")
    assert len(errors) == 9 and max(errors) < 0.001
