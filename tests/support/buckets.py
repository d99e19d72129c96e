"""A real S3 server, SeaweedFS, on loopback. It checks signatures, and lets anyone read the prefix `PUBLIC`."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from urllib.parse import quote

import httpx
import pytest
from filelock import FileLock

from engine.runtime.processes import die_with_parent

from .processes import wait_for

BUCKET, PUBLIC = "models", "public"
KEY_ID, SECRET = "SPOUTTESTKEYID0123", "dummy/Zq81+kXw4-Vb7nRt2Lm9"
# With these, no library reads this machine's own credentials, or asks a metadata address for some.
ISOLATED = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "NO_PROXY": "127.0.0.1",
    "no_proxy": "127.0.0.1",
}
_PORTS = [f"{part}.port{kind}" for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")]


class S3:
    def __init__(self, port, filer_port, process):
        import boto3
        from botocore.config import Config

        self.port, self.endpoint, self._process = port, f"http://127.0.0.1:{port}", process
        self._filer = httpx.Client(base_url=f"http://127.0.0.1:{filer_port}", timeout=60, trust_env=False)
        self.variables = ISOLATED | {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ENDPOINT_URL_S3": self.endpoint,
            "AWS_ACCESS_KEY_ID": KEY_ID,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": "us-east-1",
        }
        config = Config(retries={"max_attempts": 0}, proxies={}, request_checksum_calculation="when_required")
        self.client = boto3.Session(KEY_ID, SECRET, region_name="us-east-1").client(
            "s3", endpoint_url=self.endpoint, config=config
        )

    def upload(self, folder, prefix):
        """Returns the prefix's URL. SeaweedFS takes no uploads in its first 15 s, so this can wait that long."""
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            self.client.upload_file(str(path), BUCKET, f"{prefix}/{path.relative_to(folder).as_posix()}")
        return f"s3://{BUCKET}/{prefix}"

    def put(self, files, prefix):
        """The same for names and their bytes. The filer keeps small files itself, and so takes them at once."""
        for name, data in files.items():
            self._filer.put(f"/buckets/{BUCKET}/{quote(prefix)}/{quote(name)}", content=data).raise_for_status()
        return f"s3://{BUCKET}/{prefix}"

    def stop(self):
        self._process.kill()
        self._process.wait()


@contextmanager
def seaweed():
    """Yields an `S3` with one empty bucket. Its `variables` are what a process needs to read it."""
    program = _program()
    with tempfile.TemporaryDirectory(prefix="s3-") as folder:
        identities = [
            {"name": "owner", "credentials": [{"accessKey": KEY_ID, "secretKey": SECRET}], "actions": ["Admin"]},
            {"name": "anonymous", "actions": [f"Read:{BUCKET}/{PUBLIC}/*", f"List:{BUCKET}/{PUBLIC}/*"]},
        ]
        Path(folder, "s3.json").write_text(json.dumps({"identities": identities}))
        ports = dict(zip(_PORTS, free_ports(len(_PORTS)), strict=True))
        options = ports | {
            **{"dir": folder, "ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false"},
            **{"master.peers": "none", "volume.max": 100, "volume.minFreeSpace": "100MiB"},
            **{"s3": "true", "s3.config": "s3.json", "s3.port.iceberg": 0, "filer.saveToFilerLimit": 4_000_000},
            **{"s3.localSocket": f"{folder}/s3.sock", "filer.localSocket": f"{folder}/filer.sock"},
        }
        process = subprocess.Popen(
            [program, f"-logdir={folder}", "server", *(f"-{name}={value}" for name, value in options.items())],
            cwd=folder,
            env={"HOME": folder, "WEED_MASTER_VOLUME_GROWTH_COPY_1": "1"},  # A second volume would take 15 s.
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            preexec_fn=partial(die_with_parent, os.getpid()),
        )
        try:
            server = S3(ports["s3.port"], ports["filer.port"], process)
            wait_for(partial(_create_bucket, server.client), 60, process)
            yield server
        finally:
            process.kill()
            process.wait()
            for port in ports.values():  # It makes these whatever its options say.
                for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                    path.unlink()


def free_ports(count):
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def _create_bucket(client):
    from botocore.exceptions import BotoCoreError, ClientError

    with suppress(BotoCoreError, ClientError):
        return client.create_bucket(Bucket=BUCKET)
    return None


def _program():
    folder = Path(sys.prefix, "opt/seaweedfs")
    if found := shutil.which("weed") or shutil.which(folder / "bin/weed"):
        return found
    if not shutil.which("micromamba"):
        pytest.skip("needs SeaweedFS's weed on the PATH, or micromamba to install it")
    folder.parent.mkdir(exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.joinpath("bin/weed").exists():
            command = ["micromamba", "create", "-y", "-p", folder, "-c", "conda-forge", "seaweedfs"]
            if (done := subprocess.run(command, capture_output=True, text=True)).returncode:
                pytest.skip(f"micromamba could not install SeaweedFS: {done.stderr.strip()[-200:]}")
    return folder / "bin/weed"
