"""The lines that have been read and not yet started. Those with a long prefix in common leave together.

The prefix cache then needs room only for the prefixes that are running, and not for all those of the input.
"""

import sys
from collections import deque

from ...request.fields import ImageSource, Request
from .lines import Line

WINDOW_LINES = 4096
WINDOW_BYTES = 64 * 2**20
# Prompts are compared in blocks of this many characters. A shorter prefix is too cheap to change the order for.
BLOCK = 256


class Backlog:
    """Lines gather until `sort` makes a round of them. A round ends before the next begins, so no line starves."""

    def __init__(self) -> None:
        self.round_size = 0
        """How many lines the newest round began with."""
        self._round: deque[tuple[Line, int]] = deque()
        self._gathered: list[tuple[list[int], Line, int]] = []
        # A tree of the gathered prompts' blocks. Its nodes are numbered in the order in which they first came.
        self._nodes: dict[tuple[int, int], int] = {}
        self._bytes = 0
        self._has_long_prompts = False

    def __len__(self) -> int:
        return len(self._round) + len(self._gathered)

    @property
    def is_full(self) -> bool:
        """Until a prompt is long enough to share, reading ahead would only take memory."""
        return len(self) >= (WINDOW_LINES if self._has_long_prompts else 1) or self._bytes >= WINDOW_BYTES

    @property
    def in_round(self) -> bool:
        return bool(self._round)

    def add(self, line: Line) -> None:
        text, path = "", []
        if line.requests:
            request = line.requests[0]
            text = _prompt_text(request)
            node = hash((request.lora, request.cache_salt))  # No cached prefix is shared across these.
            for end in range(BLOCK, len(text) + 1, BLOCK):
                path.append(node := self._number(node, hash(text[end - BLOCK : end])))
        self._has_long_prompts |= bool(path)
        # A leaf of its own keeps a line in input order among those with which it shares nothing more.
        path.append(self._number(-1, len(self._gathered)))
        size = sys.getsizeof(line.row.text) + sys.getsizeof(text)
        self._gathered.append((path, line, size))
        self._bytes += size

    def sort(self) -> None:
        """Begin a round, in which each line follows the first one that has the same prefix."""
        self._gathered.sort(key=lambda entry: entry[0])
        self._round.extend((line, size) for _, line, size in self._gathered)
        self.round_size = len(self._round)
        self._gathered.clear()
        self._nodes.clear()

    def take(self) -> Line:
        line, size = self._round.popleft()
        self._bytes -= size
        return line

    def _number(self, parent: int, block: int) -> int:
        return self._nodes.setdefault((parent, block), len(self._nodes))


def _prompt_text(request: Request) -> str:
    """The prompt's parts, in the order of a usual template. With a URL, there is no template or tokenizer here."""
    if request.prompt_token_ids:
        return ",".join(map(str, request.prompt_token_ids))
    parts = [request.prompt_template or "", request.system_prompt or ""]
    parts += (tool.model_dump_json() for tool in request.tools or ())
    for message in request.messages or ():
        parts += (message.role, *map(_image_text, message.image_urls), message.text)
        parts += (call.function.arguments for call in message.tool_calls or ())
    return "".join([*parts, *map(_image_text, request.images), request.prompt])


def _image_text(image: ImageSource) -> str:
    """An image takes many tokens, however short its URL is."""
    return str(hash(image)).ljust(BLOCK)
