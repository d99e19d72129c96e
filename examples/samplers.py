"""Each sampler, before and after."""

from typing import Any

from engine import Engine, Request

CASES: list[tuple[str, dict[str, Any]]] = [
    ("Begin a story about a cat.", {"banned_strings": ["once upon a time", "whiskers"]}),
    ("Go on: la la la la la la la la la la la la", {"dry_multiplier": 0.8}),
    ("Begin a story about a cat.", {"xtc_probability": 1}),
    ("Is the sea salty?", {"regex": r"(Yes|No), because [a-z ]+\."}),
    ("What is the capital of Norway?", {"choices": ["Paris", "Oslo", "Rome"]}),
    ("What is the capital of France?", {"answer_prefix": "Arr, matey! It be"}),
]


def main(engine: Engine) -> None:
    for prompt, fields in CASES:
        print(prompt, fields)
        for name, extra in (("before", {}), ("after ", fields)):
            print(f"  {name} {engine.generate(Request(prompt, temperature=0, max_tokens=20, **extra)).text!r}")


if __name__ == "__main__":
    with Engine() as engine:
        main(engine)
