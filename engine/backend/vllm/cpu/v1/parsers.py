"""The older tool-call parsers, made to work with any tokenizer."""

from typing import Any


def without_token_check(parser: Any) -> type:
    """Llama's JSON parser insists on Llama 3's <|python_tag|>, but never uses its id."""
    if parser.__name__ != "Llama3JsonToolParser":
        return parser
    return type(parser.__name__, (parser,), {"vocab": {parser.bot_token: 0}})
