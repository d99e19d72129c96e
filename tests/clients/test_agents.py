"""The OpenAI Agents SDK's tool loop on /v1/responses, over a scripted model that calls a tool of its own accord."""

import json
from pathlib import Path

import pytest

from tests.support.apis import END, KEY, TEXT, THOUGHT, deployed, written_call
from tests.support.models import SMALL

pytestmark = pytest.mark.clients


@pytest.mark.parametrize("mode", ["whole", "streamed"])
def test_the_agents_sdk_finishes_a_tool_loop(python, mode):
    with deployed() as app:
        app.script(THOUGHT + written_call("Oslo") + END, THOUGHT + TEXT + END)
        script = Path(__file__).with_name("agent.py")
        output = python(script, mode, f"{app.url}/v1", SMALL, KEY, OPENAI_AGENTS_DISABLE_TRACING="1")
        assert json.loads(output.splitlines()[-1]) == {"answer": TEXT, "cities": ["Oslo"], "requests": 2}
        system, user, called, result = app.request.messages
    assert (system.text, user.text, result.text) == ("Use the tool.", "What is the weather in Oslo?", "Rain in Oslo")
    assert result.tool_call_id == called.tool_calls[0].id
