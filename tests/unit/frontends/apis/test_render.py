"""The routes at which vllm-router asks for a prompt's ids."""

import pytest

from tests.support.apis import CHAT, HELLO, MESSAGES, RESPONSES, with_functions

SCHEMAS = {"open": {"type": "object"}, "closed": {"type": "object", "additionalProperties": False}}


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions"])
def test_render_gives_the_ids_that_the_model_gets(plain, path):
    body = with_functions(path, SCHEMAS) if path in HELLO else {"prompt": "Once"}
    rendered = plain.http.post(f"{path}/render", json=body | {"stream": True}).json()
    plain.http.post(path, json=body).raise_for_status()
    assert rendered == {"token_ids": list(plain.backend.calls[-1].sequences[0])}
