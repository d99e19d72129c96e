"""The bytes that each token stands for. The detokenizer, healing and banned strings all work on these."""

import json
import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from ..backend.protocol import TokenMask
from ..request.errors import SetupError

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")
_BOUNDARY = "\ud800"  # It separates tokens in a search. No valid text contains this surrogate.


def _byte_level_alphabet() -> dict[int, int]:
    """Byte-level BPE spells visible bytes as themselves, and the others as code points from 256 on."""
    hidden = [*range(33), *range(127, 161), 173]
    return {256 + rank: byte for rank, byte in enumerate(hidden)}


class TokenSearch:
    """Finds tokens by their text. The whole vocabulary is joined into one string, so that a search runs in C."""

    def __init__(self, texts: Iterable[str]) -> None:
        marked = [_BOUNDARY + text for text in texts]
        self._text = "".join(marked)
        self._ends = np.cumsum([len(text) for text in marked])
        self.containing = lru_cache(1024)(self._search)

    def starting_with(self, text: str) -> NDArray[np.intp]:
        return self.containing(_BOUNDARY + text)

    def _search(self, text: str) -> NDArray[np.intp]:
        starts = [match.start() for match in re.finditer(re.escape(text), self._text)]
        return np.unique(self._ends.searchsorted(starts, side="right"))


class Vocabulary:
    """`pieces[id]` is a token's bytes. Special tokens and the model's padding ids have none."""

    def __init__(self, tokenizer: "Tokenizer", size: int) -> None:
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        steps = {step.get("type"): step for step in decoder.get("decoders", [decoder])}
        if not steps.keys() & {"ByteLevel", "ByteFallback", "Metaspace"}:
            raise SetupError("This model's tokenizer is neither byte-level BPE nor SentencePiece, which Spout needs.")
        # SentencePiece puts a space before a text, and takes it off again when it decodes.
        self.pads_start = "Strip" in steps or steps.get("Metaspace", {}).get("prepend_scheme", "never") != "never"

        ids = tokenizer.get_vocab()
        self.pieces = [b""] * max(size, max(ids.values()) + 1)
        self._special: dict[int, bytes] = {}
        added = tokenizer.get_added_tokens_decoder()
        alphabet = _byte_level_alphabet()
        for piece, token in ids.items():
            if token in added and added[token].special:
                self._special[token] = piece.encode()
            elif "ByteLevel" in steps:
                spelt = piece.translate(alphabet)
                as_it_stands = token in added or max(spelt, default="") > "\xff"
                self.pieces[token] = piece.encode() if as_it_stands else spelt.encode("latin-1")
            elif byte := _BYTE_PIECE.fullmatch(piece):
                self.pieces[token] = bytes.fromhex(byte[1])
            else:
                self.pieces[token] = piece.replace("▁", " ").encode()

    @cached_property
    def pieces_with_special(self) -> list[bytes]:
        return [self._special.get(token, piece) for token, piece in enumerate(self.pieces)]

    @cached_property
    def _by_bytes(self) -> NDArray[np.intp]:
        return np.array(sorted(range(len(self.pieces)), key=self.pieces.__getitem__))

    @cached_property
    def search(self) -> TokenSearch:
        return TokenSearch(piece.decode(errors="surrogateescape") for piece in self.pieces)

    @cached_property
    def folded(self) -> TokenSearch:
        """The same search, in case-folded text."""
        return TokenSearch(piece.decode(errors="surrogateescape").casefold() for piece in self.pieces)

    def mask(self, *groups: Sequence[int] | NDArray[np.intp]) -> TokenMask:
        mask = np.zeros(len(self.pieces), np.bool_)
        for tokens in groups:
            mask[np.asarray(tokens, np.intp)] = True
        return mask

    def extension_mask(self, prefix: bytes) -> TokenMask:
        """Every token whose bytes begin with `prefix`, or equal it."""
        start = bisect_left(self._by_bytes, prefix, key=self.pieces.__getitem__)
        end = bisect_left(self._by_bytes, True, start, key=lambda token: not self.pieces[token].startswith(prefix))
        return self.mask(self._by_bytes[start:end])
