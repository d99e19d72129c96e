"""Log-probabilities in the three shapes that clients read."""

from collections.abc import Sequence

from ...request.outputs import TokenLogprob
from ...request.types import Json


class LogprobShapes:
    def __init__(self, tokens_as_ids: bool) -> None:
        self._as_ids = tokens_as_ids

    def for_chat(self, positions: Sequence[TokenLogprob]) -> Json:
        def entry(token: TokenLogprob) -> Json:
            return {"token": self._name(token), "logprob": token.logprob, "bytes": list(token.bytes)}

        return {
            "content": [entry(token) | {"top_logprobs": list(map(entry, token.top_logprobs))} for token in positions]
        }

    def for_completion(self, positions: Sequence[TokenLogprob], offset: int) -> tuple[Json, int]:
        """`offset` is where the first token begins in the text. Also returns the offset after the last token."""
        offsets = []
        for token in positions:
            offsets.append(offset)
            offset += len(token.token)
        shape = {
            "tokens": list(map(self._name, positions)),
            "token_logprobs": [token.logprob for token in positions],
            "top_logprobs": [None if token.logprob is None else self._by_name(token) for token in positions],
            "text_offset": offsets,
        }
        return shape, offset

    def for_prompt(self, positions: Sequence[TokenLogprob]) -> list[Json | None]:
        """vLLM's `prompt_logprobs`."""

        def by_id(token: TokenLogprob) -> Json:
            return {
                str(other.token_id): {"logprob": other.logprob, "rank": other.rank, "decoded_token": other.token}
                for other in (token, *token.top_logprobs)
            }

        return [None if token.logprob is None else by_id(token) for token in positions]

    def _by_name(self, token: TokenLogprob) -> Json:
        """Tokens that hold part of a character all decode to U+FFFD, so that key keeps the likeliest one's value."""
        named: Json = {}
        for other in (*token.top_logprobs, token):
            named.setdefault(self._name(other), other.logprob)
        return named

    def _name(self, token: TokenLogprob) -> str:
        return f"token_id:{token.token_id}" if self._as_ids else token.token
