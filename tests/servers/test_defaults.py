import json

import pytest

from tests.support.models import CHAT, ROOT, assert_greedy
from tests.support.processes import Server

SYSTEM = 'Say "{arr}".\nBe a pirate.'


@pytest.mark.slow
def test_cogs_defaults_and_its_log(tmp_path):
    source = (ROOT / "predict.py").read_text()
    (tmp_path / "predict.py").write_text(
        source.replace("default=512", "default=16").replace("default=0.8", "default=2")
    )
    flags = ("--port", "0", "--system-prompt", SYSTEM, "--log", "json")
    with Server("cog", *flags, folder=tmp_path, temperature=0, system_prompt="The flag wins.") as cog:
        essay = {"prompt": "Write an essay.", "ignore_eos": True, "return_token_ids": True}
        plain, short, built_in = (
            cog.predict(essay | fields)
            for fields in ({}, {"max_tokens": 4}, {"temperature": 0.8, "seed": 1, "system_prompt": ""})
        )
        assert [one["metrics"]["completion_tokens"] for one in (plain, short)] == [16, 4]
        assert short["metrics"]["token_ids"] == plain["metrics"]["token_ids"][:4]  # The variable made it greedy.
        assert built_in["output"] != cog.predict(essay | {"system_prompt": ""})["output"]
        own = cog.predict(essay | {"system_prompt": SYSTEM + " ", "max_tokens": 1})["metrics"]["prompt_token_ids"]
        assert own[:12] == plain["metrics"]["prompt_token_ids"][:12] != built_in["metrics"]["prompt_token_ids"][:12]
        assert_greedy(cog.predict_text(CHAT | {"system_prompt": ""}), CHAT)

        line = json.loads(plain["logs"])
        assert (line["id"], line["status"], line["finish_reason"]) == (plain["id"], "succeeded", "length")
        assert (line["prompt_tokens"], line["completion_tokens"]) == (plain["metrics"]["prompt_tokens"], 16)
        assert plain["id"] in cog.log and "essay" not in cog.log
        failed = cog.predict({"prompt": "Hi", "top_p": 0})
        assert f'"id": "{failed["id"]}", "route": "/predictions", "status": "failed"' in cog.log
