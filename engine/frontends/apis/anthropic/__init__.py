"""Anthropic's Messages API."""

from ..chat_adapter import ChatAdapter
from .inputs import field_names, to_chat
from .reply import MessageReply

MESSAGES = ChatAdapter(to_chat, field_names, MessageReply, lambda count: {"input_tokens": count})
