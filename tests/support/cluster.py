"""Several real processes at once: replicas behind vllm-router, and nodes with networks of their own."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

from .models import ROOT
from .processes import SPOUT, UV, Server, run, wait_for

KEY = "a-key-for-the-cluster"
BEARER = {"Authorization": f"Bearer {KEY}"}
SCRIPTED = [sys.executable, "-m", "benchmarks.scripted"]
"""`spout` on scripted tokens. A prompt that is a number gives their rate."""
ONE_CORE = {"OMP_NUM_THREADS": "1"}
ADDRESSES = ("10.77.0.1", "10.77.0.2")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def replica(port=0, command=SPOUT, **settings):
    """Give a stopped replica's port to restart it."""
    server = Server("serve", "--port", str(port), command=command, variables=ONE_CORE, **{"api_key": KEY} | settings)
    server.http.headers.update(BEARER)
    return server


def ready_replicas(router):
    return router.http.get("/readiness").json().get("healthy_workers", 0)


@contextmanager
def router(replicas, *flags, **settings):
    flags = ["--worker-urls", *(one.url for one in replicas), "--prometheus-port", str(free_port()), *flags]
    settings = {"api_key": KEY} | settings
    with Server("router", "--port", "0", *flags, ready=r"Routing at (http://[\d.:]+)", **settings) as one:
        one.http.headers.update(BEARER)
        one.wait_for(lambda: ready_replicas(one) == len(replicas))
        yield one


def with_ray():
    """Variables under which a process can import Ray. Only these tests need it, so it has a folder of its own."""
    folder, pins = Path(sys.prefix, "ray"), ROOT / "requirements/cluster.txt"
    if not (stamp := folder / "pins").exists() or stamp.read_text() != pins.read_text():
        run(*UV, "pip", "install", "--no-deps", "--compile-bytecode", "--target", folder, "-r", pins)
        stamp.write_text(pins.read_text())
    return {
        "PYTHONPATH": f"{ROOT}{os.pathsep}{folder}",
        "PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "RAY_USAGE_STATS_ENABLED": "0",
        "HF_HUB_OFFLINE": "1",
    }


@contextmanager
def nodes():
    """The words to put before a command to run it on each of two nodes, which have `ADDRESSES`.

    Each has its own network and /dev/shm, and can reach only the other. All of their processes end with the block.
    """
    with ExitStack() as stack:

        def hold(*prefix):
            """A process that keeps new namespaces alive, as the first of its own PID namespace."""
            script = "mount -t tmpfs tmpfs /dev/shm && ip link set lo up && echo && exec sleep infinity"
            command = [*prefix, "--net", "--mount", "--pid", "--mount-proc", "--kill-child", "sh", "-c", script]
            process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            stack.callback(process.kill)
            assert process.stdout.readline(), "unshare could not make the namespaces"
            return wait_for(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text).strip()

        first = hold("unshare", "--map-root-user")
        as_its_root = ["nsenter", "--target", first, "--user", "--preserve-credentials"]
        second = hold(*as_its_root, "unshare")
        run(*as_its_root, "--net", "ip", "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", second)
        enter = ["--user", "--preserve-credentials", "--net", "--mount", "--pid", f"--wd={ROOT}"]
        prefixes = [["nsenter", "--target", pid, *enter] for pid in (first, second)]
        for prefix, own, other in zip(prefixes, ADDRESSES, reversed(ADDRESSES), strict=True):
            steps = f"ip address add {own}/24 dev eth0 && ip link set eth0 up && ip route add default via {other}"
            run(*prefix, "sh", "-c", steps)
        yield prefixes
