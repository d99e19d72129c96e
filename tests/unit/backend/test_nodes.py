"""What Spout derives for several nodes. tests/cluster runs them."""

import socket

import pytest

from engine import Engine, Settings, SetupError
from engine.backend.vllm.arguments import engine_arguments
from engine.backend.vllm.environment import environment
from engine.backend.vllm.hardware import Hardware
from engine.backend.vllm.nodes import check_agreement
from engine.node import follow_head
from engine.weights.fetch import prepare
from tests.support.models import SMALL

NODES = {"nnodes": 2, "master_addr": "127.0.0.1"}


@pytest.mark.parametrize(("given", "sizes"), [({}, (3, 2)), ({"tensor_parallel_size": 8}, (8, None))])
def test_each_node_is_a_stage_unless_the_sizes_are_given(given, sizes):
    settings = Settings(model=SMALL, engine_args=NODES | given)
    arguments = engine_arguments(settings, prepare(settings), Hardware("gpu", 4, (9, 0)), False)
    assert (arguments["tensor_parallel_size"], arguments.get("pipeline_parallel_size")) == sizes


def test_a_node_talks_on_the_interface_that_leads_to_the_first():
    variables = environment(Settings(engine_args=NODES), "gpu")
    assert (variables["VLLM_HOST_IP"], variables["GLOO_SOCKET_IFNAME"]) == ("127.0.0.1", "lo")


def test_a_machines_own_name_that_leads_to_loopback_is_refused(monkeypatch):
    monkeypatch.delenv("VLLM_HOST_IP", raising=False)
    monkeypatch.setattr(
        "socket.getaddrinfo", lambda _, port, type: [(socket.AF_INET, type, 0, "", ("127.0.1.1", port))]
    )
    with pytest.raises(SetupError, match="gpu-1, leads to loopback here"):
        environment(Settings(engine_args=NODES | {"master_addr": "gpu-1"}), "gpu")


def test_nodes_must_agree_unless_one_is_vllms_own():
    ours = {"weights": "a", "dtype": None}
    check_agreement([ours, ours, None, None], 2)
    with pytest.raises(SetupError, match="Node 1 differs from the first in its dtype, adapter rex"):
        check_agreement([ours, ours, *[ours | {"dtype": "half", "adapter rex": "b"}] * 2], 2)


@pytest.mark.parametrize(
    ("start", "settings", "cause"),
    [
        (follow_head, {"node_rank": 1}, "needs nnodes and master_addr"),
        (follow_head, {"node_rank": 1, "engine_args": {"nnodes": 2}}, "nnodes needs master_addr"),
        (Engine, {"node_rank": 1, "engine_args": NODES}, "Only the first takes requests"),
    ],
)
def test_a_node_that_cannot_join_says_why(start, settings, cause):
    with pytest.raises(SetupError, match=cause):
        start(Settings(model=SMALL, **settings))
