"""Writes a choice among JSON Schemas, each after its own prefix, as a grammar in llguidance's form of Lark."""

import json
import re


def as_lark(branches: list[tuple[list[str], str]], added_tokens: dict[str, int]) -> str:
    """Each branch is its prefixes, if it has any, and its schema as JSON."""
    choices, rules = [], []
    for number, (prefixes, schema) in enumerate(branches):
        lead = f"({' | '.join(_literal(prefix, added_tokens) for prefix in prefixes)}) SPACE? " if prefixes else ""
        choices.append(f"{lead}json_{number}")
        rules.append(f"json_{number}: %json {schema}")
    # Models begin a call on a new line, and would be steered away from calling if they couldn't.
    return "\n".join([f"start: SPACE? ({' | '.join(choices)})", r"SPACE: /[ \n]{1,2}/", *rules])


def _literal(text: str, added_tokens: dict[str, int]) -> str:
    """llguidance doesn't match an added token by its text, so the grammar refers to it by id."""
    inside = sorted((token for token in added_tokens if token in text), key=len, reverse=True)
    pieces = re.split(f"({'|'.join(map(re.escape, inside))})", text) if inside else [text]
    return " ".join(
        f"<[{added_tokens[piece]}]>" if piece in inside else json.dumps(piece, ensure_ascii=False)
        for piece in pieces
        if piece
    )
