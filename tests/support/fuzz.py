"""Requests, valid and not, for Hypothesis."""

from hypothesis import strategies as st

from .models import PERSON_FORMAT, WEATHER

AWKWARD = ["<|im_end|>", "<|im_start|>", "<s>", "\ufffd", "{prompt}", "{", "🦩", "鬱", " ", "\n", "\0", "a", "the"]
texts = st.lists(st.sampled_from(AWKWARD) | st.text(max_size=4), max_size=5).map("".join)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)
schemas = st.recursive(
    st.sampled_from(
        [{}, {"type": "string", "pattern": "(a"}, {"type": "string", "pattern": "a+?\\b"}, {"enum": []}, False]
        + [{"$ref": "#"}, {"$ref": "#/nowhere"}, {"type": "integer", "minimum": 5, "maximum": 1}, {"const": "\0"}]
        + [{"type": "number", "multipleOf": 3}, {"type": "string", "format": "email"}, {"type": "integer"}]
    ),
    lambda inner: (
        st.builds(lambda item: {"type": "array", "items": item, "minItems": 1}, inner)
        | st.builds(lambda item: {"type": "object", "properties": {"a": item}, "required": ["a"]}, inner)
        | st.builds(lambda items: {"anyOf": items}, st.lists(inner, max_size=2))
    ),
    max_leaves=3,
)
roles = st.sampled_from(["system", "user", "assistant", "tool", "developer"])
FIELDS = {
    "temperature": st.floats(0, 2),
    "top_p": st.floats(0, 1),
    "top_k": st.integers(-1, 2**70),
    "min_p": st.floats(0, 1),
    "min_tokens": st.integers(0, 2),
    "presence_penalty": st.floats(-2, 2),
    "frequency_penalty": st.floats(-2, 2),
    "repetition_penalty": st.floats(0, 10),
    "seed": st.integers(-2, 2**64),
    "stop": st.lists(texts, max_size=3),
    "system_prompt": texts,
    "prompt_template": st.just("{prompt}") | texts.map(lambda text: text + "{system_prompt}{prompt}"),
    "messages": st.lists(st.fixed_dictionaries({"role": roles, "content": texts}), max_size=3),
    "truncate_history": st.booleans(),
    "token_healing": st.just(True),
    "mix_prompt": texts,
    "mix_system_prompt": texts,
    "mix_alpha": st.floats(-10, 10),
    "response_format": st.just(PERSON_FORMAT)
    | schemas.map(lambda schema: {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}),
    "tools": st.just([WEATHER])
    | schemas.map(lambda schema: [{"type": "function", "function": {"name": "weather", "parameters": schema}}]),
    "answer_prefix": texts,
    "regex": texts | st.sampled_from(["a{2,}", "[^a]", "(", "\\b", "a|"]),
    "choices": st.lists(texts, max_size=3),
    "banned_strings": st.lists(texts, max_size=3),
    "dry_multiplier": st.floats(0, 100),
    "dry_sequence_breakers": st.lists(texts, max_size=2),
    "xtc_probability": st.floats(0, 1),
    "xtc_threshold": st.floats(0, 1),
    "thinking": st.booleans(),
    "max_thinking_tokens": st.integers(-1, 3),
    "include_reasoning": st.booleans(),
    "lora": texts,
    "images": st.lists(texts, max_size=2),
    "tool_choice": st.sampled_from(["auto", "none", "required", "weather"]),
}


@st.composite
def requests(draw, more=None):
    choices = FIELDS | (more or {})
    fields = {"prompt": draw(texts) or "Hi", "max_tokens": draw(st.integers(1, 3))}
    for name in draw(st.lists(st.sampled_from(sorted(choices)), max_size=4)):
        fields[name] = draw(json_values if draw(st.integers(0, 9)) == 9 else choices[name])
    return fields
