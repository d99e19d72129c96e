import pytest

from tests.support.runners import offline_cog


@pytest.fixture(scope="package")
def cog():
    """Its KV cache of eight blocks and its short steps make requests preempt each other, and prefill in chunks."""
    small = {"num_gpu_blocks_override": 9, "block_size": 32, "max_num_batched_tokens": 48, "max_num_seqs": 16}
    with offline_cog(small, max_model_len=128) as server:
        yield server
