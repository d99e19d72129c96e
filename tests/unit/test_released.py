"""Each line of released_names.txt is a module of the first release, then its public names."""

from importlib import import_module
from pathlib import Path

import pytest

RELEASED = [line.split() for line in Path(__file__).with_name("released_names.txt").read_text().splitlines()]


@pytest.mark.parametrize(
    ("module", "names"), [(module, names) for module, *names in RELEASED], ids=[line[0] for line in RELEASED]
)
def test_released_names_can_be_imported(module, names):
    found = import_module(f"engine.{module}")
    assert [name for name in names if not hasattr(found, name)] == []
    assert not hasattr(found, "never_released")


def test_a_released_name_is_the_same_object_as_the_current_one():
    from engine import Chunk
    from engine.decoding.text import Detokenizer

    assert (import_module("engine.request").Chunk, import_module("engine.text").TextStage) == (Chunk, Detokenizer)
