"""A project's manifest on Kubernetes' real API server, on loopback. There is no node, so no container runs."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import httpx
import pytest

from tests.support.buckets import free_ports
from tests.support.loopback import on_loopback
from tests.support.models import SMALL
from tests.support.processes import SPOUT, Server, environment, run, wait_for
from tests.unit.frontends.init.test_serve import manifest, pod_of

pytestmark = pytest.mark.cluster
NAMESPACE, NAME, KEY, ADMIN = "models", "model-7b-chat", "sk-test", "admin-token"
PROGRAMS = ("etcd", "kube-apiserver", "kubectl")
PACKAGES = ("etcd", "kubernetes-server", "kubernetes-client")


@pytest.fixture(scope="module")
def path():
    """A PATH that has Kubernetes' programs."""
    folder = Path(sys.prefix, "opt/kubernetes")
    path = f"{os.environ['PATH']}:{folder / 'bin'}"
    if not all(shutil.which(name, path=path) for name in PROGRAMS):
        if not shutil.which("micromamba"):
            pytest.skip(f"needs {', '.join(PROGRAMS)} on the PATH, or micromamba to install them")
        run("micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", *PACKAGES)
    return path


class Cluster:
    def __init__(self, folder, port, path):
        self.folder, self.url = folder, f"https://127.0.0.1:{port}"
        self.variables = {"PATH": path, "HOME": str(folder), "KUBECONFIG": self.config("admin", ADMIN)}

    def config(self, user, token):
        server = {"server": self.url, "certificate-authority": str(self.folder / "apiserver.crt")}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user, "namespace": NAMESPACE}}],
            "current-context": "test",
        }
        (self.folder / user).write_text(json.dumps(config))
        return str(self.folder / user)

    def kubectl(self, *arguments, body=None):
        return run("kubectl", "--warnings-as-errors", *arguments, input=json.dumps(body), env=self.variables)

    def is_ready(self):
        return not subprocess.run(
            ["kubectl", "get", "--raw=/readyz"], env=self.variables, capture_output=True
        ).returncode

    def create_pod(self, name, template):
        pod = {"apiVersion": "v1", "kind": "Pod"} | template | {"metadata": template["metadata"] | {"name": name}}
        self.kubectl("create", "--validate=strict", "-f", "-", body=pod)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, path):
    folder, (port, store, peer) = tmp_path_factory.mktemp("cluster"), free_ports(3)
    cluster, store = Cluster(folder, port, path), f"http://127.0.0.1:{store}"
    (folder / "tokens").write_text(f"{ADMIN},admin,admin,system:masters\n")
    run("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    etcd = {"listen-client-urls": store, "advertise-client-urls": store, "listen-peer-urls": f"http://127.0.0.1:{peer}"}
    api = {
        **{"etcd-servers": store, "bind-address": "127.0.0.1", "secure-port": port, "cert-dir": folder},
        **{"advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"},
        **{"token-auth-file": "tokens", "authorization-mode": "RBAC", "service-cluster-ip-range": "10.0.0.0/24"},
        **{"service-account-key-file": "accounts.key", "service-account-signing-key-file": "accounts.key"},
        "service-account-issuer": cluster.url,
    }
    with ExitStack() as stack:
        for program, options in (("etcd", etcd), ("kube-apiserver", api)):
            command = [program, *(f"--{name}={value}" for name, value in options.items())]
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env={"PATH": path}))
            stack.callback(process.kill)
        wait_for(cluster.is_ready, 120, process)
        cluster.kubectl("create", "namespace", NAMESPACE)
        levels = [f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")]
        cluster.kubectl("label", "namespace", NAMESPACE, *levels)
        cluster.kubectl("create", "serviceaccount", "default")  # A controller would make it.
        yield cluster


@pytest.fixture(scope="module")
def objects(cluster):
    """Those of a new project, once its README's commands have put them into the cluster."""
    project = cluster.folder / "7B chat"
    run(*SPOUT, "init", project, "--serve", "--model", SMALL, env=environment())
    (project / ".env").write_text("HF_TOKEN=hf_test\n")
    commands = re.findall(r"(?m)^.*kubectl (?:create|apply) .*", (project / "README.md").read_text())
    assert len(commands) == 3
    run("bash", "-ec", "\n".join(commands), cwd=project, env=cluster.variables | {"SPOUT_API_KEY": KEY})
    cluster.kubectl("apply", "--validate=strict", "-f", project / "kubernetes.yaml")
    return manifest(project)


@pytest.mark.parametrize("component", ["replica", "router"])
def test_its_pods_are_admitted_at_the_restricted_level(cluster, objects, component):
    template = json.loads(cluster.kubectl("get", f"deployment/{NAME}-{component}", "-o=json"))["spec"]["template"]
    cluster.create_pod(f"admitted-{component}", template)
    (container,) = template["spec"]["containers"]
    key = container["env"][0]["valueFrom"]["secretKeyRef"]
    printed = "-o=go-template={{ .data.KEY | base64decode }}".replace("KEY", key["key"])
    assert cluster.kubectl("get", "secret", key["name"], printed) == KEY
    del container["securityContext"]["capabilities"]
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        cluster.create_pod(f"refused-{component}", template)


class StandIn(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = json.dumps({"route": self.headers["x-spout-route"], "key": self.headers["x-api-key"]}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET


@contextmanager
def stand_in():
    with on_loopback(StandIn) as server:
        yield server.server_port


def test_the_router_follows_the_replicas_with_its_own_account(cluster, objects):
    pod, container = pod_of(objects, "router")
    token = cluster.kubectl("create", "token", pod["serviceAccountName"]).strip()
    variables = {one["name"]: one["value"] for one in container["env"] if "value" in one}
    variables |= {"SPOUT_API_KEY": KEY, "KUBECONFIG": cluster.config("router", token)}
    port, metrics = free_ports(2)
    probe = container["readinessProbe"]["httpGet"]["path"]

    def is_ready():
        return httpx.get(router.url + probe, trust_env=False).is_success

    with stand_in() as replica:
        arguments = [word.replace("$(POD_NAMESPACE)", NAMESPACE) for word in container["command"] + container["args"]]
        arguments += ["--host=127.0.0.1", f"--port={port}", f"--prometheus-port={metrics}"]
        arguments += [f"--service-discovery-port={replica}"]
        with Server(*arguments[1:], ready=r"Routing at (http://[\d.:]+)", variables=variables) as router:
            router.http.headers["Authorization"] = f"Bearer {KEY}"
            router.wait_for(lambda: "total_workers" in router.http.get("/readiness").json())
            cluster.create_pod("found", objects["Deployment", "replica"]["spec"]["template"])
            assert not is_ready()
            status = {"phase": "Running", "podIP": "127.0.0.1", "conditions": [{"type": "Ready", "status": "True"}]}
            cluster.kubectl("patch", "pod/found", "--subresource=status", "-p", json.dumps({"status": status}))
            router.wait_for(is_ready)
            answer = router.http.post("/v1/completions", json={"model": SMALL, "prompt": "Hi"})
            assert answer.json() == {"route": "POST /v1/completions", "key": KEY}
            cluster.kubectl("delete", "pod/found")
            router.wait_for(lambda: not is_ready(), 10)
