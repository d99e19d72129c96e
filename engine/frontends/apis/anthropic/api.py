"""Anthropic's Messages API. HTTP and RunPod both call this."""

from collections.abc import Mapping

from ....request.types import Json
from ..openai.chat_api import Accepted, ChatAPI
from .inputs import spelling, to_chat
from .reply import MessageReply


class Messages(ChatAPI):
    route = "/v1/messages"
    count_route = "/v1/messages/count_tokens"

    def to_chat(self, body: Json) -> Json:
        return to_chat(body)

    def spelling(self, body: Json) -> Mapping[str, str]:
        return spelling(body)

    def reply(self, call: Accepted) -> MessageReply:
        return MessageReply(call)

    def token_count(self, count: int) -> Json:
        return {"input_tokens": count}
