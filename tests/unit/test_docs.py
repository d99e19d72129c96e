import json
import re

import pytest

from engine import Request, Settings, Summary
from engine.frontends.runpod.variables import ENGINE_VARIABLES, SETTING_VARIABLES
from engine.request.fields import ALIASES
from engine.settings import DEFAULT_MODELS
from tests.support.models import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
INPUTS = (ROOT / "docs/inputs.md").read_text()
ROWS = {row[0]: row[1:] for row in re.findall(r"^\| `(\w+)` \|(.*?)\|(.*?)\|", INPUTS, re.MULTILINE)}


@pytest.mark.parametrize(("name", "field"), Request.model_fields.items())
def test_request_fields(name, field):
    default, limits = ROWS[name]
    assert json.loads(default.strip(" `")) == field.default
    bounds = [getattr(rule, key) for rule in field.metadata for key in ("ge", "gt", "le") if hasattr(rule, key)]
    assert re.findall(r"-?[\d.]+", limits) == list(map(str, bounds))


def test_settings():
    assert {name for name in ROWS if name.isupper()} == {f"SPOUT_{name.upper()}" for name in Settings.model_fields}
    for name, field in Settings.model_fields.items():
        if field.default is not None:
            assert json.loads(ROWS[f"SPOUT_{name.upper()}"][0].strip(" `")) == field.default


def test_names_are_all_there():
    assert all(f"`{name}`" in INPUTS for name in [*ALIASES, *DEFAULT_MODELS.values(), *Summary.__slots__])
    assert all(f"`{name}`" in (ROOT / "docs/runpod.md").read_text() for name in SETTING_VARIABLES | ENGINE_VARIABLES)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`(\w+/[\w/]*\w+\.py)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 30
    assert [path for path in paths if not (ROOT / "engine" / path).exists() and not (ROOT / path).exists()] == []
