"""What the import contracts can't see."""

import ast

from tests.support.models import ROOT


def test_no_front_end_touches_the_engines_model():
    uses = [
        f"{path.relative_to(ROOT)}:{node.lineno}"
        for path in (ROOT / "engine/frontends").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and ast.unparse(node).endswith("engine.model")
    ]
    assert not uses, "A front end reads engine.info, and never engine.model."
