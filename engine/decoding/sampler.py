"""Our own sampling, for rows that vLLM can't sample: healed ones and mixed ones."""

import numpy as np
from numpy.typing import NDArray

from .task import Task

Row = NDArray[np.floating]


class Sampler:
    """Samples one answer, token by token, with transformers' processors in transformers' order."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._random = np.random.default_rng(task.seed)
        self._prompt = np.unique(task.sequences[0])
        self._answer: list[int] = []

    def sample(self, row: Row, allowed: list[int] | None = None) -> int:
        tokens, weights = self.distribution(row, allowed)
        token = int(self._random.choice(tokens, p=weights))
        self._answer.append(token)
        return token

    def distribution(self, row: Row, allowed: list[int] | None = None) -> tuple[NDArray[np.intp], Row]:
        """The tokens that may come next, and their probabilities."""
        request = self._task.request
        scores = self._penalise(row.astype(np.float64))
        tokens = np.arange(len(scores)) if allowed is None else np.array(allowed)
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
        request = self._task.request
        written, counts = np.unique(np.array(self._answer, dtype=np.intp), return_counts=True)
        if (penalty := request.repetition_penalty) != 1:
            seen = np.union1d(self._prompt, written)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        scores[written] -= request.presence_penalty + request.frequency_penalty * counts
        if len(self._answer) < self._task.min_tokens:
            scores[list(self._task.end_tokens)] = -np.inf
        return scores
