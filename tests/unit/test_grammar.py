"""Schemas through the real grammar server, judged by what llguidance then accepts."""

import asyncio
import json
import uuid
from functools import cache
from typing import Literal

import psutil
import pytest
from llguidance import LLMatcher, hf
from pydantic import UUID4, BaseModel, Field, HttpUrl

from benchmarks.neighbours import COSTLY_SCHEMA
from engine import RequestError
from engine.backend.protocol import Constraint
from engine.backend.vllm import grammar
from tests.support.models import smol_tokenizer
from tests.support.processes import is_alive

NUMBER = {"type": "integer"}
A, B = {"properties": {"a": NUMBER}, "required": ["a"]}, {"properties": {"b": NUMBER}}
THREE = {"type": "object", "properties": dict.fromkeys("abc", NUMBER)}
vocabulary = cache(lambda: hf.from_tokenizer(smol_tokenizer()))


class Order(BaseModel):
    link: HttpUrl
    id: UUID4
    tags: set[str]
    count: int = Field(multiple_of=5)
    stock: dict[Literal["red", "blue"], int]


ORDER = {
    "link": "https://a.org/b",
    "id": str(uuid.UUID(int=1, version=4)),
    "tags": ["a"],
    "count": 10,
    "stock": {"red": 1},
}


def as_json(schema):
    return Constraint("json", schema, "response_format")


@pytest.fixture(scope="module")
def compile_schema():
    compiler = grammar.GrammarCompiler(smol_tokenizer())
    with asyncio.Runner() as runner:
        yield lambda schema: runner.run(compiler.compile(as_json(schema))).constraint.value
    compiler.close()


@pytest.mark.parametrize(
    ("schema", "fits", "others"),
    [
        (A, [{"a": 1}], [{"a": 1, "z": 2}, {}]),
        (A | {"additionalProperties": True}, [{"a": 1, "z": 2}], []),
        (A | {"required": ["a", "z"]}, [{"a": 1, "z": 2}], [{"a": 1}]),
        ({"allOf": [{"$ref": "#/$defs/A"}, B], "$defs": {"A": A}}, [{"a": 1, "b": 2}], [{"b": 2}]),
        ({"oneOf": [A, B]}, [{"a": 1}, {"b": 1}], [{"a": 1, "b": 1}]),
        (THREE | {"minProperties": 2}, [{"a": 1, "c": 1}, {"a": 1, "b": 1, "c": 1}], [{"b": 1}]),
        (THREE | {"maxProperties": 2, "required": ["b"]}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1, "b": 1, "c": 1}]),
        ({"type": "array", "items": [NUMBER, {"type": "string", "maxLength": 5000}]}, [[1, "a"]], [["a", 1]]),
        (
            {"properties": {"not": NUMBER, "format": {"const": {"if": 1}}}},
            [{"not": 1, "format": {"if": 1}}],
            [{"not": ""}],
        ),
        ({"type": "string", "format": "colour", "x-guidance": {"lenient": "no"}}, ["red"], [1]),
        (
            Order.model_json_schema(),
            [ORDER],
            [ORDER | other for other in ({"count": 7}, {"id": "1"}, {"stock": {"x": 1}})],
        ),
    ],
)
def test_what_a_grammar_allows(compile_schema, schema, fits, others):
    compiled = LLMatcher.grammar_from_json_schema(compile_schema(schema))

    def allows(value):
        matcher = LLMatcher(vocabulary(), compiled, log_level=0)
        return matcher.consume_tokens(smol_tokenizer().encode(json.dumps(value))) and matcher.is_accepting()

    assert [value for value in fits + others if allows(value)] == fits


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "objekt"}, r"is not a valid JSON Schema at \$.type"),
        ({"properties": {"a": NUMBER}, "required": 5}, r"is not a valid JSON Schema at \$.required"),
        ({"type": "string", "pattern": "(?=a)a"}, "has a pattern that is not supported"),
        ({"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
        ({"$ref": "#/nowhere"}, "nowhere"),
        (COSTLY_SCHEMA, "past the limits of 0.5 s and 256 MiB. Simplify its pattern"),
    ],
)
def test_a_refusal_names_the_keyword(compile_schema, schema, message):
    with pytest.raises(RequestError, match=f"^response_format: .*{message}"):
        compile_schema(schema)


def test_the_memory_limit_holds_by_itself(monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_SECONDS", 500)
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_BYTES", 2**20)
    compiler = grammar.GrammarCompiler(smol_tokenizer())
    with pytest.raises(RequestError, match="past the limits"):
        asyncio.run(compiler.compile(as_json({"properties": {f"k{n}": NUMBER for n in range(4000)}})))
    compiler.close()


def test_compiling_ends_when_its_caller_leaves_and_the_server_is_replaced_when_it_dies(monkeypatch):
    monkeypatch.setattr(grammar, "MAX_GRAMMAR_SECONDS", 500)
    compiler = grammar.GrammarCompiler(smol_tokenizer())

    async def until(condition):
        async with asyncio.timeout(3):
            while not (result := condition()):
                await asyncio.sleep(0.01)
        return result

    async def play():
        await compiler.compile(as_json(A))
        server = psutil.Process(compiler._server.pid)
        await until(lambda: not server.children())
        compiling = asyncio.create_task(
            compiler.compile(as_json({"type": "string", "pattern": "^(((a{1000}){1000}){1000}){99}$"}))
        )
        (child,) = await until(lambda: [child for child in server.children() if child.cpu_times().user > 0.1])
        compiling.cancel()
        await until(lambda: not is_alive(child))
        server.kill()
        await until(lambda: not is_alive(server))
        assert await compiler.compile(as_json(B))

    asyncio.run(play())
    compiler.close()
