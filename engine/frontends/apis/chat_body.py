"""The body that every API's conversation becomes: a chat completion's, with only functions for tools."""

from collections.abc import Iterable

from ...request.types import Json
from .objects import JsonObject, is_blank
from .toolbox import NAMED_KINDS, Toolbox, identify


class ChatBody(Json):
    """The fields, and what their translation found. `conversation` is the caller's name for `messages`."""

    def __init__(self, fields: Json, toolbox: Toolbox, left_out: Iterable[str], conversation: str) -> None:
        super().__init__(fields)
        self.tools = toolbox.tools
        self.left_out = [*toolbox.left_out, *left_out]
        self.conversation = conversation


def from_chat_completion(data: Json) -> ChatBody:
    body, toolbox = JsonObject(data), Toolbox()
    for entry in body.children("tools"):
        tool, details = identify(entry)
        if tool.kind in NAMED_KINDS:
            toolbox.add_named(tool, details)
        else:
            toolbox.leave_out(tool.kind)
    return ChatBody(with_tools(data, toolbox.read_choice(body)), toolbox, (), "messages")


def with_tools(data: Json, tools: Json) -> Json:
    """`tools: []` turns the deployment's tools off, so it is passed on only if the caller gave a list."""
    given = data.get("tools")
    is_given = given == [] or not is_blank(given)
    return data | tools | ({} if tools["tools"] or is_given else {"tools": None})
