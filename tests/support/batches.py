"""A batch's records from an engine that is already open."""

from engine.frontends.batch.lines import LineReader
from engine.frontends.batch.rows import read_rows
from engine.frontends.batch.runner import StopSignals, answer_lines


def records(engine, file, flags):
    lines = map(LineReader(engine.settings, flags).read, read_rows(file, "", needs_content=True))
    return (line.record for line in answer_lines(engine, lines, in_order=True, signals=StopSignals()))
