"""Functions of the first release, which sampled in the front process. The engine itself no longer uses them."""

from collections.abc import AsyncGenerator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from ..backend.protocol import Backend, DecodeParams, Step
from .heal import HealingPrefix

Row = NDArray[np.floating]  # A log-probability for each token of the vocabulary.
# Stands in for minus infinity, which a zero or negative weight would turn into NaN.
_FLOOR = -1e4


def blend(first: Row, second: Row, alpha: float) -> Row:
    mixed: Row = (1 - alpha) * np.maximum(first, _FLOOR) + alpha * np.maximum(second, _FLOOR)
    return mixed


def mix(backend: Backend, params: DecodeParams, prefix: HealingPrefix | None) -> AsyncGenerator[Step, None]:
    return backend.tokens(replace(params, first_tokens=np.bincount(prefix.candidates) > 0) if prefix else params)


heal = mix


class Sampler:
    """Samples one answer, token by token, with transformers' processors in transformers' order."""

    def __init__(self, params: DecodeParams) -> None:
        self._params = params
        self._random = np.random.default_rng(params.seed)
        self._prompt = np.unique(params.sequences[0])
        self._answer: list[int] = []

    def sample(self, row: Row, allowed: list[int] | None = None) -> int:
        tokens, weights = self.distribution(row, allowed)
        token = int(self._random.choice(tokens, p=weights))
        self._answer.append(token)
        return token

    def distribution(self, row: Row, allowed: list[int] | None = None) -> tuple[NDArray[np.intp], Row]:
        """The tokens that may come next, and their probabilities."""
        request = self._params.request
        scores = self._penalise(row.astype(np.float64))
        allowed = allowed or request.allowed_token_ids or None
        tokens = np.arange(len(scores)) if allowed is None else np.unique(allowed)
        if allowed is not None:
            scores = scores[tokens]
        if request.temperature == 0:
            return tokens[[scores.argmax()]], np.ones(1)
        if 0 < request.top_k < len(scores):
            keep = scores >= np.partition(scores, -request.top_k)[-request.top_k]
            tokens, scores = tokens[keep], scores[keep]
        with np.errstate(over="ignore"):
            weights = np.exp((scores - scores.max()) / request.temperature)
        if request.top_p < 1:
            order = np.argsort(-weights)
            order = order[: np.searchsorted(weights[order].cumsum(), request.top_p * weights.sum()) + 1]
            tokens, weights = tokens[order], weights[order]
        keep = weights >= request.min_p  # The likeliest token's weight is 1.
        return tokens[keep], weights[keep] / weights[keep].sum()

    def _penalise(self, scores: Row) -> Row:
        request = self._params.request
        written, counts = np.unique(np.array(self._answer, dtype=np.intp), return_counts=True)
        if request.logit_bias:
            scores[list(request.logit_bias)] += list(request.logit_bias.values())
        if (penalty := request.repetition_penalty) != 1:
            seen = np.union1d(self._prompt, written)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[written] -= request.presence_penalty + request.frequency_penalty * counts
        if len(self._answer) < self._params.min_tokens:
            scores[list(self._params.end_tokens)] = -np.inf
        return scores
