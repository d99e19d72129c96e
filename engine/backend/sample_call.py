"""One tool call that a chat template writes at start-up, and that a parser must read back to be chosen."""

from ..request.types import Json

NAME = "find_port"
ARGUMENTS: Json = {"city": "Le Havre", "days": 3}
TOOL: Json = {
    "type": "function",
    "function": {
        "name": NAME,
        "description": "Finds a port.",
        "parameters": {
            "type": "object",
            "properties": {
                "city": {"type": "string", "description": "Where."},
                "days": {"type": "integer", "description": "How long."},
            },
            "required": ["city"],
        },
    },
}
