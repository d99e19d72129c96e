"""Applies Spout's options to one step's batch. It works with either model runner, and never syncs with the device."""

from collections.abc import Callable, Iterable, Sequence
from random import Random

import torch
from torch import Tensor

from .dry import Repeats
from .ops import blend, exclude_top_choices, restrict, to_device, truncate
from .options import Sample, SamplerOptions, StepPlan, unpack

TopKTopP = Callable[[Tensor, Tensor | None, Tensor | None], Tensor]
_NEVER = 2.0  # A threshold that no probability reaches.


class Layout:
    """Where each request's logits are. With speculation, `offsets` numbers the rows within each request."""

    def __init__(self, request_ids: Iterable[str], device: torch.device, offsets: Tensor | None = None) -> None:
        self.index = {request_id: index for index, request_id in enumerate(request_ids)}
        self._device = device
        self._offsets = offsets

    def indices(self, request_ids: Iterable[str | None]) -> Tensor:
        return to_device([self.index[str(request_id)] for request_id in request_ids], self._device)

    def rows(self, request_ids: Iterable[str | None]) -> Tensor:
        indices = self.indices(request_ids)
        return indices if self._offsets is None else torch.searchsorted((self._offsets == 0).cumsum(0), indices + 1)


class BatchSampler:
    """In each step, call `begin`. If that leaves any `samples`, call `mix`, `process` and `finish` around sampling."""

    def __init__(self, vocabulary_size: int, device: torch.device, top_k_top_p: TopKTopP) -> None:
        self.samples: Sequence[Sample] = ()
        self.dropped: Sequence[str] = ()
        self._size = vocabulary_size
        self._device = device
        self._top_k_top_p = top_k_top_p
        self._options: dict[str, SamplerOptions] = {}
        self._later_masks: dict[str, Tensor] = {}
        self._repeats = Repeats(vocabulary_size, device)

    def begin(self, plan: StepPlan, finished: Iterable[str]) -> None:
        self.samples, self.dropped = plan
        for request_id in finished:
            if self._options.pop(request_id, None):
                self._later_masks.pop(request_id, None)
                self._repeats.remove(request_id)
        for request_id, _, _, options, history in self.samples:
            if options:
                self._options[request_id] = options
                if options.later_mask:
                    self._later_masks[request_id] = self._mask(options.later_mask)
                if options.dry:
                    self._repeats.start(request_id, history, unpack(options.dry_breakers, self._size))

    def mix(self, logits: Tensor, layout: Layout) -> Tensor:
        """Blend each mix's logits. This runs first, so that penalties and log-probabilities see the blend."""
        if not (mixes := [sample for sample in self.samples if sample.partner_id]):
            return logits
        rows = layout.rows(sample.request_id for sample in mixes)
        partners = layout.rows(sample.partner_id for sample in mixes)
        (alpha,) = self._columns([[self._options[sample.request_id].alpha] for sample in mixes])
        logits = logits.float()
        return logits.index_copy_(0, rows, blend(logits.index_select(0, rows), logits.index_select(0, partners), alpha))

    def process(self, logits: Tensor, layout: Layout) -> Tensor:
        """After vLLM's penalties, and before its temperature. `logits` are float32, and may be a part of the batch."""
        present = [sample for sample in self.samples if sample.request_id in layout.index]
        for uses, apply in (
            (self._is_masked, self._restrict),
            (self._uses_dry, self._dry),
            (self._uses_xtc, self._xtc),
        ):
            if samples := list(filter(uses, present)):
                rows = layout.rows(sample.request_id for sample in samples)
                logits.index_copy_(0, rows, apply(logits.index_select(0, rows), samples))
        return logits

    def finish(self, sampled: Tensor, layout: Layout) -> None:
        """`sampled` has a row for each request. Each follower is given its leader's token there."""
        if mixes := [sample for sample in self.samples if sample.partner_id]:
            tokens = sampled.index_select(0, layout.indices(sample.request_id for sample in mixes))
            sampled.index_copy_(0, layout.indices(sample.partner_id for sample in mixes), tokens)
        if request_ids := [sample.request_id for sample in self.samples if self._uses_dry(sample)]:
            self._repeats.append(request_ids, sampled[layout.indices(request_ids), 0])

    def _has_first_mask(self, sample: Sample) -> bool:
        options = self._options[sample.request_id]
        return bool(options.first_mask) and sample.position == len(options.written)

    def _is_masked(self, sample: Sample) -> bool:
        return sample.request_id in self._later_masks or self._has_first_mask(sample)

    def _uses_dry(self, sample: Sample) -> bool:
        return sample.request_id in self._repeats.slots

    def _uses_xtc(self, sample: Sample) -> bool:
        return bool(self._options[sample.request_id].xtc)

    def _restrict(self, logits: Tensor, samples: list[Sample]) -> Tensor:
        masks = [
            self._mask(self._options[sample.request_id].first_mask or b"")
            if self._has_first_mask(sample)
            else self._later_masks[sample.request_id]
            for sample in samples
        ]
        return restrict(logits, torch.stack(masks))

    def _dry(self, logits: Tensor, samples: list[Sample]) -> Tensor:
        request_ids = [sample.request_id for sample in samples]
        settings = self._columns([self._options[request_id].dry or () for request_id in request_ids])
        return self._repeats.penalise(logits, request_ids, *settings)

    def _xtc(self, logits: Tensor, samples: list[Sample]) -> Tensor:
        """XTC comes after top-k, top-p and min-p, so for these requests they are applied here and not by vLLM."""
        values = []
        for sample in samples:
            options = self._options[sample.request_id]
            probability, threshold = options.xtc or (0, 0)
            # The draw depends only on seed and position, so batching and preemption can't change the answer.
            acts = Random(options.seed << 32 | sample.position).random() < probability
            values.append([*options.truncation, threshold if acts else _NEVER])
        temperature, top_k, top_p, min_p, threshold = self._columns(values)
        k = top_k.flatten().int() if any(row[1] < self._size for row in values) else None
        p = top_p.flatten() if any(row[2] < 1 for row in values) else None
        probabilities = truncate(logits, temperature, min_p, lambda scaled: self._top_k_top_p(scaled, k, p))
        return exclude_top_choices(logits, probabilities, threshold)

    def _mask(self, bits: bytes) -> Tensor:
        return to_device(unpack(bits, self._size), self._device)

    def _columns(self, rows: Sequence[Sequence[float]]) -> Tensor:
        """Transpose per-request settings into one column tensor per setting, with a single copy to the device."""
        return to_device(list(zip(*rows, strict=True)), self._device, torch.float32).unsqueeze(-1)
