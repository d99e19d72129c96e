"""Nearly valid JSON for Hypothesis. Random JSON seldom gets past a parser's first check."""

import json

from hypothesis import settings
from hypothesis import strategies as st

from .fuzz import json_values

# One of each kind of value, and those that Python's own conversions fail on.
EDGES = [None, True, False, 0, 1, -1, 2.0, 1.5, 2**63, 10**400, 1e308, float("inf"), float("nan")]
EDGES += ["", "x", "1", "²", "9" * 5000, "\ud800", "\0", "{", '["\\ud800"]', "[" * 5000, "a{99999999999}"]
EDGES += [[], [[]], [None], [1], ["x"], [{}], {}, {"type": {}}, {"\ud800": 1}, json.loads("[" * 600 + "]" * 600)]
# Hypothesis would print these in full for each example, so it draws only their places.
values = st.integers(0, len(EDGES) - 1).map(EDGES.__getitem__) | json_values
_GONE = object()


def share(fraction):
    """Settings for a test whose examples are slow. The profile still scales their number."""
    return settings(max_examples=max(1, int(settings().max_examples * fraction)))


def paths(node):
    """The keys that lead to each value inside this one."""
    for key in range(len(node)) if isinstance(node, list) else node if isinstance(node, dict) else ():
        yield (key,)
        yield from ((key, *rest) for rest in paths(node[key]))


def replaced(node, path, value=_GONE):
    """A copy with this value at the path, or with none there."""
    key, *rest = path
    copy = node.copy()
    if rest or value is not _GONE:
        copy[key] = replaced(node[key], rest, value) if rest else value
    else:
        del copy[key]
    return copy


def mutated(*documents, names=()):
    """One of the documents, with one value replaced or removed, or with one of `names` added at its top."""

    def changes(document):
        places = st.sampled_from(list(paths(document)))
        places |= st.sampled_from([(name,) for name in sorted(names)]) if names else st.nothing()
        removals = st.sampled_from(list(paths(document))).map(lambda path: replaced(document, path))
        replacements = st.tuples(places, values).map(lambda change: replaced(document, *change))
        return st.integers(0, 7).flatmap(lambda kind: removals if kind == 7 else replacements)

    return st.one_of(*map(changes, documents))


@st.composite
def cuts(draw, whole):
    """A string or bytes, in pieces that aren't empty."""
    places = sorted({0, len(whole), *draw(st.lists(st.integers(0, len(whole)), max_size=12))})
    return [whole[start:end] for start, end in zip(places, places[1:], strict=False)]


def strict_json(text):
    """Python reads NaN and Infinity, which other languages' clients refuse."""

    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
