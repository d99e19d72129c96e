"""Replicate's JavaScript client and LangChain's Replicate model, on the real HTTP app over a scripted engine."""

import json
import os
import shutil
import sys

import pytest

from tests.support.processes import UV, Server, run
from tests.support.runners import no_network

pytestmark = pytest.mark.clients
KEY = "test-key"
INPUTS = {"prompt": "200", "max_new_tokens": 40}  # To the scripted engine, the prompt is its tokens a second.
JAVASCRIPT = """
const Replicate = require("replicate");
const [baseUrl, auth, input] = JSON.parse(process.argv[1]);
const client = new Replicate({ baseUrl, auth });

async function streamed(name, input) {
  let text = "";
  for await (const event of client.stream(name, { input })) text += event;
  return text;
}

async function main() {
  const texts = [];
  for (const name of ["any/model", "any/model:version"]) {
    texts.push((await client.run(name, { input })).join(""), await streamed(name, input));
  }
  texts.push((await client.run("any/model", { input, wait: { mode: "poll", interval: 20 } })).join(""));
  const slow = { ...input, prompt: "25" };
  texts.push((await client.run("any/model", { input: slow, wait: { mode: "block", timeout: 1 } })).join(""));
  const bad = { ...input, top_p: 0 };
  const failures = [() => client.run("any/model", { input: bad }), () => streamed("any/model", bad)];
  const errors = await Promise.all(failures.map((fail) => fail().catch((error) => error.message)));
  const created = await client.predictions.create({ version: "v", input: { ...input, images: [Buffer.from("abc")] } });
  const file = await client.files.get(created.input.images[0].split("/").pop());
  console.log(JSON.stringify({ texts, errors, size: file.size }));
}

main();
"""
LANGCHAIN = """
import json, sys
from langchain_community.llms import Replicate

inputs = json.loads(sys.argv[1])
prompt, texts = inputs.pop("prompt"), []
for name in ("any/model", "any/model:version"):
    llm = Replicate(model=name, model_kwargs=inputs)
    texts += [llm.invoke(prompt), "".join(llm.stream(prompt))]
print(json.dumps(texts))
"""


@pytest.fixture(scope="module")
def server():
    command = [sys.executable, "-m", "benchmarks.scripted"]
    with Server("serve", "--port", "0", command=command, api_key=KEY) as server:
        server.http.headers["Authorization"] = f"Bearer {KEY}"
        yield server
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def text(server):
    return server.http.post("/generate/", json=INPUTS).json()["response"]


@pytest.mark.skipif(not shutil.which("npm"), reason="needs Node.js and npm")
def test_javascript(server, text, tmp_path):
    quiet = ["--no-audit", "--no-fund", "--no-update-notifier", "--ignore-scripts"]
    run("npm", "install", "--prefix", tmp_path, *quiet, "replicate@1.4.0")
    arguments = json.dumps([f"{server.url}/replicate/v1", KEY, INPUTS])
    result = json.loads(run("node", "-e", JAVASCRIPT, arguments, cwd=tmp_path))
    assert result["texts"] == [text] * 6 and result["size"] == 3
    assert ["top_p: should be greater than 0" in error for error in result["errors"]] == [True, True]


def test_langchain(server, text, tmp_path):
    folder = tmp_path / "environment"
    run(*UV, "venv", "--python", sys.executable, folder)
    run(*UV, "pip", "install", "--python", folder / "bin/python", "langchain-community==0.4.2", "replicate==1.0.7")
    variables = {"REPLICATE_BASE_URL": f"{server.url}/replicate", "REPLICATE_API_TOKEN": KEY}
    variables |= {"REPLICATE_POLL_INTERVAL": "0.02", "LANGSMITH_TRACING": "false", "NO_PROXY": "127.0.0.1"}
    with no_network() as offline:
        output = run(folder / "bin/python", "-c", LANGCHAIN, json.dumps(INPUTS), env=os.environ | variables | offline)
    shutil.rmtree(folder)
    assert json.loads(output) == [text] * 4
