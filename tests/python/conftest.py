import pytest

from engine import Engine
from tests.support import models
from tests.support.processes import wait_for


@pytest.fixture(scope="package")
def shared_engine():
    """Its KV cache of 768 tokens is small enough that a few requests preempt each other."""
    small = {"num_gpu_blocks_override": 25, "block_size": 32}
    with Engine(**models.SETTINGS, max_model_len=512, engine_args=small, metrics=True) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    yield shared_engine
    assert shared_engine.problem is None
    wait_for(lambda: not shared_engine.busy)
