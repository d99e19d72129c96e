import io
import tracemalloc
from types import SimpleNamespace

import pytest

from engine import Chunk, Settings, Stream, Summary
from engine.frontends.batch.run import records
from engine.frontends.cli.main import _request_fields, build_parser
from engine.frontends.cli.sweep import side_by_side


def test_side_by_side_wraps_into_bands():
    answers = {alpha: Chunk("one two three four five six seven") for alpha in (0, 0.5, 1)}
    lines = side_by_side(answers, 60).splitlines()
    assert max(map(len, lines)) <= 60
    assert [cell.strip() for cell in lines[0].split("|")] == ["alpha 0", "alpha 0.5"] and "alpha 1" in lines


@pytest.mark.slow
def test_batch_memory_stays_flat():
    def answer(request):
        stream = Stream()
        stream.finish(Chunk(request.prompt, Summary("stop", 1, 1, 0, 0, 0)))
        return stream

    def peak(count):
        file = io.StringIO('{"prompt": "Hello"}\n' * count)
        tracemalloc.start()
        done = sum(1 for _ in records(SimpleNamespace(settings=Settings(), stream=answer), file, {}))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert done == count
        return size

    assert peak(20_000) < 2 * 2**20  # About 100 bytes a line, were any kept.


def test_a_list_of_strings_is_a_repeated_flag_or_json():
    flags = ["--banned-strings", "as an AI", "--banned-strings", '["a", "b"]', "--choices", "[sic]"]
    fields = _request_fields(build_parser().parse_args(["run", *flags, "--dry-sequence-breakers", "[]"]))
    assert fields == {"banned_strings": ["as an AI", "a", "b"], "choices": ["[sic]"], "dry_sequence_breakers": []}
