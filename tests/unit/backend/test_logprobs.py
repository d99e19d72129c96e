import pytest
from vllm.logprobs import FlatLogprobs

from engine.backend.protocol import Logprobs
from engine.backend.vllm.logprobs import read_logprobs

pytestmark = pytest.mark.each_vllm
LIKELIEST = [(30, -0.5), (28, -1.5), (284, -2.5), (7, -9.0)]


@pytest.mark.parametrize("count", [0, 1, 3])
@pytest.mark.parametrize("rank", [1, 2, 3, 4])
def test_steps_that_vllm_has_merged_keep_every_alternative(rank, count):
    token, top = LIKELIEST[rank - 1], LIKELIEST[:count]
    step, merged = FlatLogprobs(), FlatLogprobs()
    step.append_fast(*zip(token, *top, strict=True), [rank, *range(1, count + 1)], [None] * (count + 1))
    merged.extend(step)
    assert read_logprobs(merged, count) == read_logprobs(step, count) == [Logprobs(*token, rank, top)]
