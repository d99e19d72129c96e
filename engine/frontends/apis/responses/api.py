"""OpenAI's Responses API, without storage. HTTP and RunPod both call this."""

from collections.abc import Mapping

from ....request.types import Json
from ..openai.chat_api import Accepted, ChatAPI
from .inputs import SPELLING, to_chat
from .reply import ResponseReply


class Responses(ChatAPI):
    route = "/v1/responses"
    count_route = "/v1/responses/input_tokens"

    def to_chat(self, body: Json) -> Json:
        return to_chat(body)

    def spelling(self, body: Json) -> Mapping[str, str]:
        return SPELLING

    def reply(self, call: Accepted) -> ResponseReply:
        return ResponseReply(call)

    def token_count(self, count: int) -> Json:
        return {"object": "response.input_tokens", "input_tokens": count}
