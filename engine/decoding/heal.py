"""Token healing: take the prompt's last token back, and let the model choose among its extensions."""

from dataclasses import replace

from ..backend.protocol import DecodeParams
from ..request.errors import RequestError
from .vocabulary import Vocabulary


def remove_last_token(
    params: DecodeParams, vocabulary: Vocabulary, controls: frozenset[int]
) -> tuple[DecodeParams, int | None]:
    """Returns the new parameters and the removed token. A control token stays, because no other token extends it."""
    last = params.sequences[0][-1]
    if any(ids[-1] != last for ids in params.sequences):
        raise RequestError("token_healing", "needs both prompts of a mix to end in the same token")
    if last in controls | params.end_tokens or not (removed := vocabulary.pieces[last]):
        return params, None
    if any(len(ids) < 2 for ids in params.sequences):
        raise RequestError("token_healing", "needs a prompt of at least two tokens")
    shorter = [ids[:-1] for ids in params.sequences]
    return replace(params, sequences=shorter, first_tokens=vocabulary.extension_mask(removed)), last
