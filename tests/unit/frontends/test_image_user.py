"""Whether the worker's image leaves root, judged by the kernel on real files. `nobody` stands for its user."""

import os
import pwd
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from engine import Settings
from engine.frontends import image_user
from engine.frontends.cli import main
from engine.frontends.image_user import VARIABLE, leave_root, obstacle
from engine.frontends.init.project import render
from tests.support.models import ROOT

PYTHON = sys.executable
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
# A shell stands for the Python that is started again, as this one may lie where only root can read it.
PROGRAM = """
import sys
from engine import Settings
from engine.frontends.image_user import leave_root
sys.executable = "/bin/sh"
sys.orig_argv = ["python", "-c", "echo $(id -u) $(id -G) $HOME $USER $(stat -c %u /proc/$$/fd)"]
leave_root(Settings(cache_dir=sys.argv[1]))
print("still root")
"""


@pytest.fixture
def user():
    return pwd.getpwnam("nobody")


@pytest.fixture
def top(monkeypatch):
    """A container's files: root's home, /src and a volume that root owns. pytest's own folders are closed to others."""
    with tempfile.TemporaryDirectory() as name:
        top = Path(name)
        top.chmod(0o755)
        for folder, mode in (("root", 0o700), ("src", 0o1777), ("volume", 0o755)):
            make(top / folder, mode)
        for variable in (*image_user._CACHE_VARIABLES, "HF_TOKEN_PATH"):
            monkeypatch.delenv(variable, raising=False)
        monkeypatch.setenv("HOME", str(top / "root"))
        monkeypatch.setattr("engine.settings.RUNPOD_VOLUME", top / "volume")
        monkeypatch.setattr(sys, "executable", "/bin/sh")
        monkeypatch.chdir(top / "src")
        yield top


def make(path, mode):
    path.touch() if path.suffix else path.mkdir()
    path.chmod(mode)
    return path


def hub_cache(top, mode):
    return make(make(top / "volume/huggingface-cache", mode) / "hub", mode)


@as_root
def test_an_empty_volume_must_be_writable(top, user):
    ids = (os.getresuid(), os.getresgid(), os.getgroups())
    assert obstacle(Settings(), user) == f"can't write to {top}/volume"
    assert (os.getresuid(), os.getresgid(), os.getgroups()) == ids
    assert (top / "volume").stat().st_mode & 0o777 == 0o755 and not any((top / "volume").iterdir())
    os.chown(top / "volume", user.pw_uid, -1)
    assert obstacle(Settings(), user) is None


@as_root
@pytest.mark.parametrize(
    ("name", "mode", "verb"),
    [
        ("triton", 0o755, "write to"),
        ("blob.lock", 0o644, "write to"),
        ("blob.bin", 0o600, "read"),
        ("blob.bin", 0o644, ""),
    ],
)
def test_what_root_wrote_on_an_earlier_run(top, user, name, mode, verb):
    inner = make(hub_cache(top, 0o777) / "spout", 0o777)
    (inner / "dangling.lock").symlink_to("gone")
    path = make(inner / name, mode)
    assert obstacle(Settings(), user) == (f"can't {verb} {path}" if verb else None)


@as_root
def test_a_read_only_cache_needs_only_reading(top, user, monkeypatch):
    cache = hub_cache(top, 0o755)
    monkeypatch.setattr(os, "statvfs", lambda path: SimpleNamespace(f_flag=os.ST_RDONLY * (path == cache)))
    assert obstacle(Settings(), user) is None
    cache.chmod(0o700)
    assert obstacle(Settings(), user) == f"can't read {cache}"


@as_root
def test_only_the_cache_in_use_counts(top, user, monkeypatch):
    assert obstacle(Settings(cache_dir="models"), user) is None
    monkeypatch.setenv("HF_HOME", str(top / "volume/hf"))
    assert obstacle(Settings(cache_dir="models"), user) == f"can't write to {top}/volume"


@as_root
def test_without_a_volume_only_a_cache_in_roots_home_keeps_root(top, user):
    (top / "volume").rmdir()
    assert obstacle(Settings(), user) is None
    (top / "root/.cache/huggingface").mkdir(parents=True)
    assert obstacle(Settings(), user) == f"can't write to {top}/root/.cache/huggingface"


@as_root
def test_local_weights_must_be_readable(top, user):
    weights = make(make(top / "adapter", 0o755) / "adapter_model.safetensors", 0o600)
    settings = Settings(cache_dir="models", loras={"mine": weights.parent})
    assert obstacle(settings, user) == f"can't read {weights}"
    weights.chmod(0o644)
    assert obstacle(settings, user) is None


@as_root
def test_a_container_that_may_not_change_its_user(top, user):
    with patch.object(os, "setresuid", side_effect=PermissionError(1, "Operation not permitted")):
        assert "can't be switched to" in obstacle(Settings(), user)
    assert os.getresgid() == (os.getegid(),) * 3


@as_root
def test_the_command_starts_again_as_the_user_or_says_why_not(top, user):
    def start(cache, name):
        variables = os.environ | {VARIABLE: name, "PYTHONPATH": str(ROOT)}
        done = subprocess.run([PYTHON, "-c", PROGRAM, cache], capture_output=True, text=True, env=variables, check=True)
        return done.stdout.strip(), done.stderr.strip()

    assert start("models", "nobody") == (f"{user.pw_uid} {user.pw_gid} {user.pw_dir} nobody {user.pw_uid}", "")
    reason = f"Running as root, because the user nobody (uid {user.pw_uid}) can't write to {top}/volume."
    assert start(top / "volume", "nobody") == ("still root", reason)
    assert "has no user missing" in start("models", "missing")[1]
    assert start("models", "") == start("models", "root") == ("still root", "")


def test_a_user_from_docker_run_gets_a_home_and_a_name(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 1234)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with patch.dict(os.environ, {VARIABLE: "spout", "HOME": str(tmp_path / "missing")}, clear=True):
        leave_root(Settings())
        assert Path.home().parent == tmp_path and Path.home().is_dir() and os.environ["USER"] == "spout"


@pytest.mark.parametrize("command", ["runpod", "serve", "fetch"])
def test_a_command_decides_before_it_loads_anything(command):
    arguments = main.build_parser().parse_args([command, "--cache-dir", "/mine"])
    with patch.object(main, "leave_root", side_effect=SystemExit) as decide, pytest.raises(SystemExit):
        main._dispatch(arguments, [], None)
    assert decide.call_args.args[0].hub_cache == Path("/mine")


@pytest.mark.parametrize("text", [(ROOT / "Dockerfile").read_text(), render("Dockerfile")], ids=["checkout", "project"])
def test_each_image_has_the_user_and_files_that_it_can_read(text):
    assert re.search(rf"useradd --create-home .* (\w+)\nENV {VARIABLE}=\1\n", text)
    copies = re.findall(r"(?m)^COPY .*", text.partition("pip install")[2])
    assert copies and all(re.search("--chmod=(755|644) ", line) for line in copies)


@as_root
def test_a_buckets_credentials_that_only_root_can_read_keep_the_worker_root(top, user, monkeypatch):
    os.chown(top / "volume", user.pw_uid, -1)
    monkeypatch.setenv("HOME", str(top))
    profiles = make(top / ".aws", 0o700)
    assert obstacle(Settings(), user) is None
    assert obstacle(Settings(model="s3://models/rex"), user) == f"can't read {profiles}"
