"""Each sampler, before and after."""

from typing import Any

from engine import Engine, Request

CASES: list[tuple[str, dict[str, Any]]] = [
    ("How do you feel today?", {"banned_strings": ["as an AI", "I'm an AI", "I'm just"]}),
    ("Go on: la la la la la la la la la la la la", {"dry_multiplier": 0.8}),
    ("Begin a story about a cat.", {"xtc_probability": 1}),
    ("When did the Second World War end?", {"regex": r"\d{4}-\d\d-\d\d"}),
    ("Is this review positive or negative? 'I loved it.'", {"choices": ["positive", "negative"]}),
    ("What is the capital of France?", {"answer_prefix": "Ahoy! That be"}),
]


def main(engine: Engine) -> None:
    for prompt, fields in CASES:
        print(prompt, fields)
        for name, extra in (("before", {}), ("after ", fields)):
            print(f"  {name} {engine.generate(Request(prompt, temperature=0, max_tokens=20, **extra)).text!r}")


if __name__ == "__main__":
    with Engine() as engine:
        main(engine)
