"""Keeps speculation from changing an answer, on either of vLLM's model runners."""

from typing import Any

import torch
from torch import Tensor


def takes_guesses_on_v1(sampling: Any) -> bool:
    """V1 checks a guess without `logit_bias` and `min_p`, and with random numbers that the seed would then lack."""
    return not (sampling.temperature or sampling.logit_bias)


def restore_v1_processors(runner: Any) -> None:
    """With speculation, V1 leaves these two out. They are right for a request that gets no guesses.

    This can go once V1 applies them to guesses.
    """
    from vllm.v1.sample.logits_processor import LogitBiasLogitsProcessor, MinPLogitsProcessor

    processors, arguments = runner.input_batch.logitsprocs, (runner.vllm_config, runner.device, False)
    processors.non_argmax_invariant.append(LogitBiasLogitsProcessor(*arguments))
    processors.argmax_invariant.append(MinPLogitsProcessor(*arguments))


def verify_v2_by_sampling() -> None:
    """Accept a guess only if it is the token that the seed gives at its position.

    For a guess without probabilities of its own, that accepts as often as vLLM's rejection sampling, whose other random
    numbers would change a seeded answer. This can go once vLLM verifies that way.
    """
    from vllm.v1.worker.gpu.sample.gumbel import gumbel_sample
    from vllm.v1.worker.gpu.spec_decode import rejection_sampler

    verify = rejection_sampler.rejection_sample

    def verify_sampled(logits: Tensor, draft_logits: Tensor | None, *arguments: Any, **keywords: Any) -> Any:
        if draft_logits is None and "watermark_key" not in keywords:
            _, _, positions, _, rows, _, temperature, seeds, *_ = arguments
            tokens = gumbel_sample(
                logits, rows, temperature, seeds, positions, False, False, use_fp64=keywords["use_fp64"]
            )
            logits = torch.full_like(logits, -torch.inf).scatter_(1, tokens.unsqueeze(1), 0)
        return verify(logits, draft_logits, *arguments, **keywords)

    rejection_sampler.rejection_sample = verify_sampled
