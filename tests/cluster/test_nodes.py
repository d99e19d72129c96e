"""One model across two network namespaces, by the commands of docs/scaling.md."""

import json
import shutil
import signal
import sys
import tempfile
from contextlib import ExitStack

import pytest
import torch
from safetensors.torch import load_file, save_file

from engine.settings import installed_device
from tests.support import checkpoints, models
from tests.support.cluster import ONE_CORE, nodes, with_ray
from tests.support.models import CHAT, CONTINUE, HEAL, MIX, assert_greedy
from tests.support.processes import SPOUT, Server, environment, run
from tests.support.recipes import recipe
from tests.weights.agreement import TOLERANCE

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.small_model,
    pytest.mark.skipif(installed_device() != "cpu", reason="needs a device for each node"),
]
HEADING = "One model on several nodes"
REAL_MIX = MIX | {"mix_alpha": 0.5, "return_token_ids": True}
ASK = """
import httpx, json, sys
from concurrent.futures import ThreadPoolExecutor
ask = lambda body: httpx.post("http://127.0.0.1:8000/generate/", json=body, timeout=300, trust_env=False).json()
print(json.dumps(list(ThreadPoolExecutor(4).map(ask, json.loads(sys.argv[1])))))
"""
PRETEND_GPU = """
def register():
    return "pretend_gpu_platform.Platform"
"""
PLATFORM = """
from vllm.platforms.cpu import CpuPlatform

class Platform(CpuPlatform):
    ray_device_key = "GPU"

    @classmethod
    def get_device_communicator_cls(cls):
        from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator

        # Under Ray, it would take the nodes to share their memory.
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False
        return super().get_device_communicator_cls()
"""


def launch(node, words, variables, ready="Waiting for the", **settings):
    variables = variables | ONE_CORE | {"HF_HUB_OFFLINE": "1"}
    return Server(*words[1:], command=[*node, *SPOUT], url="http://-", ready=ready, variables=variables, **settings)


def assert_text_of_one_worker(node):
    requests = [CHAT, CONTINUE, HEAL, REAL_MIX]
    *answers, mixed = json.loads(run(*node, sys.executable, "-c", ASK, json.dumps(requests)))
    for answer, fields in zip(answers[:2], requests, strict=False):
        assert_greedy(answer["response"], fields)
    assert answers[2]["response"].startswith("//")
    first, second = models.prompt_ids({"prompt": MIX["prompt"]}), models.prompt_ids(CHAT)
    assert mixed["token_ids"] == models.mix_reference(first, second, 0.5, len(mixed["token_ids"]))


@pytest.mark.parametrize("ending", ["first", "second"])
def test_vllms_own_mode_gives_the_text_of_one_worker_and_ends_as_a_whole(ending):
    variables, (head_words, other_words) = recipe("scaling.md", HEADING)
    with (
        nodes() as (first, second),
        launch(second, other_words, variables) as other,
        launch(first, head_words, variables, "Ready at") as head,
    ):
        assert "Joined the first node, as node 1." in other.log
        assert_text_of_one_worker(first)
        if ending == "first":
            head.family[1].terminate()  # The process that nsenter started.
            assert (head.process.wait(60), other.process.wait(60)) == (0, 0)
        else:
            other.family[1].send_signal(signal.SIGKILL)
            assert head.process.wait(60) == 1
            assert head.log.endswith("a worker on another node has gone\n")
        head.assert_gone()
        other.assert_gone()


def test_a_node_with_other_weights_or_another_gpus_sizes_stops_the_start(tmp_path):
    variables, (head_words, other_words) = recipe("scaling.md", HEADING)
    folder = shutil.copytree(models.small_folder(), tmp_path / "retrained")
    weights = load_file(folder / "model.safetensors")
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * 2}, folder / "model.safetensors")
    smaller = json.dumps(json.loads(variables["SPOUT_ENGINE_ARGS"]) | {"max_num_batched_tokens": 384})
    with (
        nodes() as (first, second),
        launch(second, other_words, variables | {"SPOUT_ENGINE_ARGS": smaller}, model=folder) as other,
        launch(first, head_words, variables) as head,
    ):
        assert head.process.wait(300) == 1
        assert "Node 1 differs from the first in its max_num_batched_tokens, weights." in head.log
        other.process.wait(60)


def test_an_act_order_checkpoint_runs_on_both_nodes(tmp_path):
    variables, (head_words, other_words) = recipe("scaling.md", HEADING)
    reference = checkpoints.write_gptq(folder := tmp_path / "gptq", checkpoints.load_tiny(), act_order=True)
    request = CHAT | {"max_new_tokens": 1, "logprobs": 0}
    with (
        nodes() as (first, second),
        launch(second, other_words, variables, model=folder),
        launch(first, head_words, variables, "Ready at", model=folder),
    ):
        (answer,) = json.loads(run(*first, sys.executable, "-c", ASK, json.dumps([request])))
    expected = reference(torch.tensor([models.prompt_ids(CHAT)])).logits[0, -1].log_softmax(-1).max().item()
    assert answer["logprobs"][0]["logprob"] == pytest.approx(expected, abs=TOLERANCE)


def test_ray_gives_the_text_of_one_worker(tmp_path):
    variables, (*starts, words) = recipe("scaling.md", HEADING, 1)
    (tmp_path / "pretend_gpu.py").write_text(PRETEND_GPU)
    (tmp_path / "pretend_gpu_platform.py").write_text(PLATFORM)
    (plugin := tmp_path / "pretend_gpu-0.dist-info").mkdir()
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: pretend_gpu\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text("[vllm.platform_plugins]\npretend_gpu = pretend_gpu:register\n")
    with ExitStack() as stack:
        # Ray's sockets need a shorter path than pytest's.
        ray = with_ray() | variables | ONE_CORE
        ray |= {"RAY_TMPDIR": stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))}
        ray |= {"PYTHONPATH": f"{ray['PYTHONPATH']}:{tmp_path}", "GLOO_SOCKET_IFNAME": "eth0"}
        first, second = stack.enter_context(nodes())
        small = ["--num-gpus=1", "--num-cpus=1", "--object-store-memory=100000000"]
        for node, start in zip((first, second), starts, strict=True):
            run(*node, *start, *small, env=environment() | ray)
        stack.enter_context(launch(first, words, ray, "Ready at"))
        assert "RayWorkerProc" in run(*second, "ps", "ax")
        assert_text_of_one_worker(first)
