"""`spout init --serve`: the manifest against Kubernetes' schema, and the image's command on scripted tokens."""

import dataclasses
import json
import os
import re
import runpy
import signal
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import kubernetes_validate
import pytest
import yaml

from engine import Settings, SetupError
from engine.frontends.cli.main import build_parser
from engine.frontends.cog import prediction
from engine.frontends.init import init, project
from engine.frontends.init import server as project_server
from engine.frontends.lifecycle import STOP_SIGNALS
from engine.weights.preview import preview
from tests.support.buckets import SECRET, free_ports
from tests.support.models import SMALL, prompt_ids
from tests.support.processes import wait_for
from tests.support.thinking import scripted
from tests.unit.frontends.init.test_init import (
    WHEEL,
    adapter_files,
    checkpoint_files,
    contents,
    create,
    load,
    write,
)
from tests.unit.frontends.init.test_start_time import offer_70b

pytestmark = pytest.mark.usefixtures("surroundings")

OLDEST_KUBERNETES = "1.27"


def serving(folder, model="acme/llama", runpod=False, **flags):
    assert init({"model": model} | flags, folder, runpod=runpod, serve=True) == 0
    return manifest(folder)


def manifest(folder):
    """Each object, by its kind and component."""
    objects = yaml.safe_load_all((folder / "kubernetes.yaml").read_text())
    return {(one["kind"], one["metadata"]["labels"]["app.kubernetes.io/component"]): one for one in objects}


def pod_of(objects, component):
    pod = objects["Deployment", component]["spec"]["template"]["spec"]
    return pod, pod["containers"][0]


def validate(objects, version=OLDEST_KUBERNETES):
    for one in objects.values():
        assert kubernetes_validate.validate(one, version, strict=True) in version


@pytest.mark.parametrize("version", [OLDEST_KUBERNETES, kubernetes_validate.latest_version()])
def test_the_manifest_keeps_to_kubernetes_schema(folder, version):
    objects = serving(folder)
    assert len(objects) == 8
    validate(objects, version)
    pod_of(objects, "replica")[1]["startupProbe"]["failureTreshold"] = 1
    with pytest.raises(kubernetes_validate.ValidationError, match="failureTreshold"):
        validate(objects, version)


def test_the_service_leads_to_the_routers_and_they_find_the_replicas(folder):
    objects = serving(folder, max_concurrency=16)
    labels = {}
    for component in ("router", "replica"):
        spec = objects["Deployment", component]["spec"]
        labels[component] = spec["template"]["metadata"]["labels"]
        budget = objects["PodDisruptionBudget", component]["spec"]
        assert spec["selector"] == budget["selector"] == {"matchLabels": labels[component]}
        assert spec["replicas"] > budget["maxUnavailable"] >= spec["strategy"]["rollingUpdate"]["maxUnavailable"]
    service = objects["Service", "router"]["spec"]
    assert service["type"] == "ClusterIP" and service["selector"] == labels["router"]
    (pod, router), (_, replica) = pod_of(objects, "router"), pod_of(objects, "replica")
    arguments, passed_on = build_parser().parse_known_args([*router["command"][1:], *router["args"]])
    assert (arguments.command, arguments.port) == ("router", router["ports"][0]["containerPort"])
    assert {f"{name}={value}" for name, value in labels["replica"].items()} <= set(passed_on)
    assert f"--service-discovery-port={replica['ports'][0]['containerPort']}" in passed_on
    assert {"name": "SPOUT_MAX_CONCURRENCY", "value": "16"} in router["env"] and router["image"] == replica["image"]
    assert objects["RoleBinding", "router"]["subjects"] == [
        {"kind": "ServiceAccount", "name": pod["serviceAccountName"]}
    ]
    assert "limits" not in router["resources"]


@pytest.mark.parametrize("component", ["replica", "router"])
def test_a_pod_is_the_images_ordinary_user_and_gets_no_service_links(folder, component):
    pod, container = pod_of(serving(folder), component)
    (user,) = re.findall(r"(?m)^USER (\d+):", (folder / "Dockerfile.serve").read_text())
    assert pod["securityContext"]["runAsUser"] == int(user) != 0 and pod["securityContext"]["runAsNonRoot"]
    assert container["securityContext"]["capabilities"] == {"drop": ["ALL"]} and pod["enableServiceLinks"] is False
    assert {mount["name"] for mount in container["volumeMounts"]} == {volume["name"] for volume in pod["volumes"]}


@pytest.mark.parametrize(("flags", "grace"), [({}, 300), ({"shutdown_grace": 44.5}, 45)])
def test_starts_and_stops_get_their_time(folder, server, flags, grace):
    offer_70b(server)
    objects = serving(folder, **flags)
    (pod, replica), (routers_pod, router) = pod_of(objects, "replica"), pod_of(objects, "router")
    assert replica["startupProbe"]["periodSeconds"] * replica["startupProbe"]["failureThreshold"] == 3960
    assert "RUNPOD_INIT_TIMEOUT=3960\n" in (folder / "Dockerfile.serve").read_text()
    for component in ("replica", "router"):
        assert objects["Deployment", component]["spec"]["progressDeadlineSeconds"] > 3960 + grace
    assert {"name": "SPOUT_SHUTDOWN_GRACE", "value": str(grace)} in replica["env"]
    assert pod["terminationGracePeriodSeconds"] > grace + 5
    pause = int(router["lifecycle"]["preStop"]["exec"]["command"][1])
    assert routers_pod["terminationGracePeriodSeconds"] > grace + pause


@pytest.mark.parametrize(
    ("large", "flags", "gpus", "card_mib", "memory", "disk"),
    [
        (False, {}, 1, "22528", "8Gi", "25Gi"),
        (True, {}, 2, "81100", "16Gi", "142Gi"),
        (False, {"engine_args": {"tensor_parallel_size": 2}}, 2, "14950", "16Gi", "25Gi"),
        (False, {"engine_args": {"data_parallel_size": 3, "cpu_offload_gb": 2}}, 3, "22528", "30Gi", "25Gi"),
        (True, {"engine_args": {"pipeline_parallel_size": 4}}, 4, "45465", "32Gi", "142Gi"),
        (False, {"model": "acme/dora"}, 1, "22528", "23Gi", "40Gi"),
        (False, {"model": "acme/gated"}, 1, None, "8Gi", "25Gi"),
    ],
)
def test_resources_follow_the_sizing(folder, server, capsys, large, flags, gpus, card_mib, memory, disk):
    server.repos["acme/dora"] = adapter_files("acme/llama", use_dora=True)
    if large:
        offer_70b(server)
    pod, replica = pod_of(serving(folder, **flags), "replica")
    assert replica["resources"] == {
        "requests": {"cpu": gpus + 1, "memory": memory, "ephemeral-storage": disk},
        "limits": {"nvidia.com/gpu": gpus},
    }
    assert re.findall(r'"Gt", "values": \["(\d+)"', json.dumps(pod)) == [card_mib] * bool(card_mib)
    assert ("a guess" in capsys.readouterr().out) == (not card_mib)


def test_several_nodes_are_warned_of(folder, caplog):
    serving(folder, engine_args={"nnodes": 2})
    assert "runs each replica in one pod" in caplog.text


@pytest.mark.parametrize(
    ("title", "name"),
    [
        ("7B chat", "model-7b-chat"),
        ("no", "no"),
        ("模型", "model"),
        ('a: "b"\n$(HOME) #', "a-b-home"),
        ("x" * 40 + "." + "y" * 40, "x" * 40 + "-[0-9a-f]{6}"),
    ],
)
def test_any_folder_gives_valid_names(tmp_path, title, name):
    objects = serving(tmp_path / title)
    assert re.fullmatch(name, objects["Service", "router"]["metadata"]["name"])
    for one in objects.values():
        for text in (one["metadata"]["name"], *one["metadata"]["labels"].values()):
            assert re.fullmatch(r"[a-z]([a-z0-9-]{0,61}[a-z0-9])?", text)


def test_the_key_is_only_in_the_secret_that_the_readme_creates(folder, caplog):
    objects = serving(folder, api_key="sk-verysecret", cors_origins="https://app.example")
    assert b"verysecret" not in b"".join(contents(folder).values()) and "README.md shows how" in caplog.text
    assert load(folder)["SETTINGS"] == {"model": "acme/llama", "cors_origins": ["https://app.example"]}
    readme = (folder / "README.md").read_text()
    for component in ("replica", "router"):
        key = pod_of(objects, component)[1]["env"][0]["valueFrom"]["secretKeyRef"]
        assert f"kubectl create secret generic {key['name']} --from-file={key['key']}=" in readme


def test_a_bucket_keeps_its_name_and_its_credentials_stay_out(folder, monkeypatch, caplog):
    model, endpoint = "s3://models/llama", "http://127.0.0.1:9"
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setattr(  # Reading a bucket has its own tests, with a server that is slow to start.
        "engine.frontends.init.deployment.preview",
        lambda _, scratch: dataclasses.replace(preview(Settings(model="acme/llama"), scratch), name=model),
    )
    with pytest.raises(SetupError, match="holds your AWS_SECRET_ACCESS_KEY"):
        serving(folder, model, defaults={"system_prompt": SECRET})
    objects = serving(folder, model)
    assert load(folder)["SETTINGS"] == {"model": model} and not (folder / "weights").exists()
    written = b"".join(contents(folder).values())
    assert SECRET.encode() not in written and endpoint.encode() not in written
    assert f"downloads {model}, and no credentials" in caplog.text
    (source,) = pod_of(objects, "replica")[1]["envFrom"]
    readme = (folder / "README.md").read_text()
    assert source["secretRef"]["optional"] and f"secret generic {source['secretRef']['name']} " in readme
    assert f"spout fetch --model {model} " in readme and "holds no credentials for its bucket" in readme


def test_the_image_installs_the_routers_pins_from_the_wheel(folder):
    serving(folder)
    (path,) = re.findall(r"site-packages/(\S+)", (folder / "Dockerfile.serve").read_text())
    assert b"vllm-router==" in zipfile.ZipFile(folder / "vendor" / WHEEL).read(path)


def test_the_two_images_share_their_layers_and_no_file(folder):
    serving(folder, runpod=True)
    names = {*project.COG_FILES, *project.RUNPOD_FILES, *project.SERVE_FILES, f"vendor/{WHEEL}"}
    assert contents(folder).keys() == names
    worker, server = (
        re.sub(r"(?m)^#.*\n", "", (folder / name).read_text()).partition("-r requirements.txt")[0]
        for name in project.DOCKERFILES
    )
    assert worker == server


def run(folder, monkeypatch):
    """The image's command, in this process and on loopback. Here the package is `engine`."""
    python, *arguments = json.loads(re.search(r"(?m)^ENTRYPOINT (.*)", (folder / "Dockerfile.serve").read_text())[1])
    assert python == "python"
    monkeypatch.setattr(sys, "argv", [*arguments, "--host", "127.0.0.1"])
    monkeypatch.setattr("engine.frontends.init.entry.show_progress", lambda: None)
    monkeypatch.setitem(sys.modules, "spout.frontends.cog.prediction", prediction)
    monkeypatch.setitem(sys.modules, "spout.frontends.init.server", project_server)
    monkeypatch.syspath_prepend(folder)
    handlers = {number: signal.getsignal(number) for number in STOP_SIGNALS}
    try:
        runpy.run_path(folder / arguments[0], run_name="__main__")
    finally:
        sys.modules.pop("predict", None)
        for number, handler in handlers.items():
            signal.signal(number, handler)


def test_the_images_command_serves_the_project_as_it_was_last_edited(folder, monkeypatch):
    text = 'Say "Arr".\nNever $(HOME), ${PATH} or C:\\new: {{ x }}'
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    _, replica = pod_of(serving(folder, SMALL, defaults={"system_prompt": text, "temperature": 0.25}), "replica")
    assert b"Arr" not in (folder / "kubernetes.yaml").read_bytes() + (folder / "Dockerfile.serve").read_bytes()
    path = folder / "predict.py"
    path.write_text(path.read_text().replace("SETTINGS = {", 'SETTINGS = {"served_name": "rex", "shutdown_delay": 0,'))
    (port,) = free_ports(1)
    for variable in [*replica["env"], {"name": "PORT", "value": str(port)}]:
        monkeypatch.setenv(variable["name"], variable.get("value", "sk-test"))
    backend = scripted("plain", "Arr<|im_end|>")
    monkeypatch.setattr(project_server, "Engine", backend.engine)

    def is_ready(http):
        with suppress(httpx.TransportError):
            return http.get("/ping").status_code == 200

    def call():
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=60) as http:
            wait_for(lambda: is_ready(http))
            try:
                for probe in ("startupProbe", "readinessProbe", "livenessProbe"):
                    assert http.get(replica[probe]["httpGet"]["path"]).status_code == 200
                assert http.get("/v1/models").status_code == 401
                body = {"model": "rex", "messages": [{"role": "user", "content": "Hi"}]}
                return http.post("/v1/chat/completions", json=body, headers={"Authorization": "Bearer sk-test"}).json()
            finally:
                signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with ThreadPoolExecutor(1) as thread, pytest.raises(SystemExit, match="^0$"):
        calling = thread.submit(call)
        run(folder, monkeypatch)
    answer, (asked,) = calling.result(), backend.calls
    assert (answer["model"], answer["choices"][0]["message"]["content"]) == ("rex", "Arr")
    assert asked.sequences == [prompt_ids({"system_prompt": text, "prompt": "Hi"})]
    assert asked.request.temperature == 0.25


def test_copies_are_served_from_any_working_folder_on_runpods_port(folder, tmp_path, monkeypatch):
    model = write(tmp_path / "base", checkpoint_files())
    serving(folder, model, loras={"pirate": write(tmp_path / "pirate", adapter_files(model))})
    calls = []
    monkeypatch.setattr("engine.frontends.init.server.serve", lambda *arguments: calls.append(arguments) or 0)
    monkeypatch.setenv("PORT", "8080")
    with pytest.raises(SystemExit, match="^0$"):
        run(folder, monkeypatch)
    ((_, settings, _, port),) = calls
    paths = [os.path.abspath(path) for path in (settings.model, settings.loras["pirate"])]
    assert paths == [str(folder / "weights/base"), str(folder / "weights/pirate")] and port == 8080
    monkeypatch.setenv("PORT_HEALTH", "8081")
    with pytest.raises(SystemExit, match="PORT_HEALTH is 8081.*Set it to 8080"):
        run(folder, monkeypatch)


def test_it_can_be_added_to_a_project_as_that_now_stands(folder, tmp_path):
    create(folder, max_concurrency=8, defaults={"system_prompt": "a\\\nb"})
    path = folder / "predict.py"
    path.write_text(path.read_text().replace("SETTINGS = {", 'SETTINGS = {"engine_args": {"tensor_parallel_size": 2},'))
    before = contents(folder)
    with pytest.raises(SetupError, match="give only --upgrade --serve"):
        init({}, folder, serve=True)
    init({}, folder, upgrade=True, serve=True)
    added = contents(folder)
    serving(fresh := tmp_path / "fresh" / folder.name, max_concurrency=8, engine_args={"tensor_parallel_size": 2})
    assert all(added[name] == (fresh / name).read_bytes() for name in project.SERVE_FILES)
    assert added["predict.py"] == before["predict.py"] and added["README.md"].startswith(before["README.md"])
    assert b"kubectl create secret" in added["README.md"]


def test_a_clone_without_its_weights_gets_guesses_and_a_warning(folder, tmp_path, caplog):
    create(folder, write(tmp_path / "model", checkpoint_files()))
    (folder / "weights").rename(tmp_path / "ignored")
    init({}, folder, upgrade=True, serve=True)
    assert "./weights/model was not read, so sizes and time limits are guesses: There is no folder" in caplog.text
    validate(manifest(folder))


def test_an_upgrade_and_a_refresh_keep_the_owners_edits(folder, tmp_path, caplog):
    model = write(tmp_path / "model", checkpoint_files())
    serving(folder, model, runpod=True)
    edits = {"kubernetes.yaml": ("replicas: 2", "replicas: 5"), "Dockerfile.serve": ("EXPOSE", "ENV MINE=1\nEXPOSE")}
    for name, (old, new) in edits.items():
        (folder / name).write_text((folder / name).read_text().replace(old, new))
    edited = contents(folder)
    # Make it a project of a Spout that had another CUDA.
    with zipfile.ZipFile(folder / "vendor/cog_spout-0.1.9-py3-none-any.whl", "w") as old:
        with zipfile.ZipFile(folder / "vendor" / WHEEL) as new:
            for name in filter(re.compile(r"/files/|gpu\.txt").search, new.namelist()):
                old.writestr(name, new.read(name).replace(b"cuda:13.0.1", b"cuda:12.8.1"))
        (folder / "vendor" / WHEEL).unlink()
    write(folder, {name: edited[name].replace(b"cuda:13.0.1", b"cuda:12.8.1") for name in project.DOCKERFILES})
    init({}, folder, upgrade=True, serve=True)
    init({"model": model}, folder, refresh=True)
    assert contents(folder) == edited and not caplog.text
