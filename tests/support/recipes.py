"""The commands in the docs, for the tests that run them."""

import re
import shlex

from .models import ROOT


def recipe(page, heading, number=0):
    """The variables that a `sh` block under a heading exports, and the words of each of its commands."""
    section = (ROOT / "docs" / page).read_text().partition(f"# {heading}\n")[2]
    block = re.findall(r"```sh\n(.*?)```", section, re.DOTALL)[number]
    lines = [[word for word in shlex.split(line, comments=True) if word != "&"] for line in block.splitlines()]
    variables = dict(words[1].split("=", 1) for words in lines if words[0] == "export")
    return variables, [words for words in lines if words[0] != "export"]
