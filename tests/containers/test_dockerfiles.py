"""Each Dockerfile, unchanged, on a stand-in base and with the CPU's vLLM."""

import os
import re
import shutil
import subprocess
from contextlib import contextmanager
from importlib.metadata import distributions

import psutil
import pytest

from tests.support import models
from tests.support.models import CONTINUE, ROOT, SMALL, assert_greedy
from tests.support.processes import SPOUT, Server, environment, run
from tests.support.runpod_queue import worker

pytestmark = [pytest.mark.containers, pytest.mark.small_model, pytest.mark.timeout(1800)]
LIMITS = ["--network", "host", "--pull=never", "--ulimit", "nofile=20000", "--ulimit", "nproc=4096"]
USER = "10001"


def with_the_cpus_vllm(requirements):
    """The file's other lines, with the CPU set in place of the pins. It differs only in vLLM and what that needs."""
    others = [line for line in requirements.read_text().splitlines() if "==" not in line]
    pins = [f"{one.name}=={one.version}" for one in distributions() if re.match("torch$|vllm|nvidia|cuda", one.name)]
    requirements.write_text("\n".join([*others, *pins, (ROOT / "requirements/cpu.txt").read_text()]))


@pytest.fixture(scope="module", params=["checkout", "project"])
def image(request, podman, tmp_path_factory):
    context = tmp_path_factory.mktemp(request.param) / "context"
    if request.param == "checkout":
        shutil.copytree(ROOT, context, ignore=shutil.ignore_patterns(".venv", ".git", "models"))
        with_the_cpus_vllm(context / "requirements/gpu.txt")
    else:
        run(*SPOUT, "init", context, "--runpod", env=environment())
        with_the_cpus_vllm(context / "requirements.txt")
    return build(podman, context, request.param)


def build(podman, context, tag, dockerfile="Dockerfile"):
    # As for the launcher, a local folder may hold torch's small CPU build.
    links = [link for link in os.environ.get("PIP_FIND_LINKS", "").split() if os.path.isdir(link)]
    wheels = [f"--volume={link}:{link}:ro" for link in links]
    (context.parent / "pip.conf").write_text(f"[global]\nfind-links = {' '.join(links)}\n")
    wheels.append(f"--volume={context.parent / 'pip.conf'}:/etc/pip.conf:ro")
    run(*podman, "build", *LIMITS, *wheels, "--file", context / dockerfile, "--tag", tag, context)
    return tag


@pytest.fixture
def volume(tmp_path):
    """A network volume with the model in its cache, named in lower case as RunPod names it."""
    repository = next(folder for folder in models.small_folder().parents if folder.name.startswith("models--"))
    shutil.copytree(repository, tmp_path / "huggingface-cache/hub" / repository.name.lower())
    run("chmod", "-R", "u=rwX,go=rX", tmp_path)
    return tmp_path


@contextmanager
def container(podman, image, volume, mode):
    command = [*podman, "run", *LIMITS, "--name", "worker", f"--volume={volume}:/runpod-volume:{mode}"]
    command += ["--env", "RUNPOD_*", "--env", "HF_HUB_OFFLINE=1"]
    if image == "checkout":  # A project has its own settings.
        command += ["--env", f"SPOUT_MODEL={SMALL}", "--env", "SPOUT_DTYPE=float32"]
    try:
        with worker(command=[*command, image]) as server:
            yield server
    finally:
        subprocess.run([*podman, "rm", "--force", "worker"], capture_output=True)


@pytest.mark.parametrize(
    ("mode", "owner", "user"),
    [("rw", USER, USER), ("ro", "0", USER), ("rw", "0", "0")],
    ids=["the user's volume", "a read-only volume", "root's volume"],
)
def test_the_worker_answers_as_an_ordinary_user_where_it_can(podman, image, volume, mode, owner, user):
    run("chown", "-R", owner, volume)
    with container(podman, image, volume, mode) as server:
        assert_greedy(server.queue.run(CONTINUE | {"repetition_penalty": 1})["output"], CONTINUE)
        main = psutil.Process(int(run(*podman, "inspect", "--format", "{{.State.Pid}}", "worker")))
        assert {str(process.uids().real) for process in (main, *main.children(recursive=True))} == {user}
        assert ("Running as root" in server.log) == (user == "0")


def test_the_server_answers_under_the_manifests_restrictions(podman, volume, tmp_path_factory):
    context = tmp_path_factory.mktemp("server") / "context"
    run(*SPOUT, "init", context, "--serve", env=environment())
    with_the_cpus_vllm(context / "requirements.txt")
    image = build(podman, context, "server", "Dockerfile.serve")
    (volume / ".cache").mkdir()
    (volume / "huggingface-cache").rename(volume / ".cache/huggingface")
    run("chown", "-R", USER, volume)
    restricted = [*podman, "run", *LIMITS, "--read-only", "--cap-drop=ALL", "--security-opt=no-new-privileges"]
    run(*restricted, "--rm", "--entrypoint=python", image, "-c", "import vllm_router.launch_router")
    command = [*restricted, "--name=server", f"--volume={volume}:/home/spout", "--env=HF_HUB_OFFLINE=1", image]
    try:
        with Server("--host=127.0.0.1", "--port=0", command=command) as server:
            assert server.http.get("/ping").status_code == 200
            answer = server.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 2, "temperature": 0})
            assert answer.json()["choices"][0]["text"]
            main = psutil.Process(int(run(*podman, "inspect", "--format", "{{.State.Pid}}", "server")))
            assert str(main.uids().real) == USER
    finally:
        subprocess.run([*podman, "rm", "--force", "server"], capture_output=True)
