"""Text -> token ids, with a cache that lets a chat's next turn tokenise little more than what is new.

A tokenizer first splits its text at the added tokens, and what lies between two of them has no effect on the rest. So a
cached piece runs from one control token to a later one. Neighbours share that token, which may strip spaces around it.
"""

import re
from array import array
from collections.abc import Collection, Iterator
from hashlib import blake2b
from itertools import pairwise
from threading import Lock

from cachetools import LRUCache
from tokenizers import Tokenizer

# Text up to this length is tokenised directly. Caching it, or releasing the GIL, would cost more than it saves.
SHORT_CHARACTERS = 1000
CACHE_BYTES = 8 * 2**20
_ENTRY_BYTES = 400  # The overhead of one entry: its key, and its share of the cache's tables.


class Encoder:
    def __init__(self, tokenizer: Tokenizer, controls: Collection[str]) -> None:
        self._tokenizer = tokenizer
        self._boundary = re.compile("|".join(map(re.escape, _boundaries(tokenizer, controls))) or "(?!)")
        self._cache: LRUCache[bytes, array[int]] = LRUCache(CACHE_BYTES, _size)
        self._lock = Lock()

    def encode(self, text: str) -> list[int]:
        # The batch call releases the GIL, so a huge prompt doesn't freeze other streams. But it wakes a thread pool.
        if len(text) <= SHORT_CHARACTERS:
            return list(self._tokenizer.encode(text, add_special_tokens=False).ids)
        return list(self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids)

    def encode_cached(self, text: str, cache_salt: str | None) -> list[int]:
        """Like `encode`. Only calls with the same salt share pieces, so timing can't reveal another caller's text."""
        if len(text) <= SHORT_CHARACTERS:
            return self.encode(text)
        ids: list[int] = []
        salt = blake2b((cache_salt or "").encode()).digest()
        for piece in self._pieces(text):
            key = blake2b(piece.encode(), digest_size=32, key=salt).digest()
            with self._lock:
                known = self._cache.get(key)
            if known is None:
                known = array("I", self.encode(piece))
                if _size(known) <= CACHE_BYTES // 8:  # One huge piece must not push all others out.
                    with self._lock:
                        self._cache[key] = known
            ids[-1:] = known  # A piece begins with the control token that ended the one before.
        return ids

    def _pieces(self, text: str) -> Iterator[str]:
        """Each cut depends only on the text before it, so a chat that grows still hits its cached pieces."""
        start = 0
        while boundary := self._boundary.search(text, start + SHORT_CHARACTERS):
            yield text[start : boundary.end()]
            start = boundary.start()
        yield text[start:]


def _boundaries(tokenizer: Tokenizer, controls: Collection[str]) -> list[str]:
    """The control tokens that the tokenizer finds wherever their text stands, whatever is around it."""
    added = {token.content: token for token in tokenizer.get_added_tokens_decoder().values()}
    initials, inner = {text[0] for text in added}, {character for text in added for character in text[1:]}
    extended = {short for short, long in pairwise(sorted(added)) if long.startswith(short)}

    def always_found(text: str) -> bool:
        if added[text].single_word or text != text.strip() or text[0] in inner or text in extended:
            return False
        # The tokenizer matches normalised tokens last, so any other added token that overlaps one would win.
        overlapped = not initials.isdisjoint(text[1:]) or any(text[:end] in added for end in range(len(text)))
        return not added[text].normalized or (tokenizer.normalizer is None and not overlapped)

    return list(filter(always_found, controls))


def _size(ids: "array[int]") -> int:
    return _ENTRY_BYTES + ids.itemsize * len(ids)
