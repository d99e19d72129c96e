"""What a node other than the first runs in place of an `Engine`."""

from .backend.vllm.follower import follow_head

__all__ = ["follow_head"]
