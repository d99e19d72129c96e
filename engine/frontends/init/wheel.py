"""The running Spout as a wheel, for a project's vendor/ folder."""

import base64
import csv
import hashlib
import io
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib.metadata import distributions
from pathlib import Path

from ...request.errors import SetupError
from ..cog.package import IS_CHECKOUT, PACKAGE, ROOT

# An installer adds these files. Some hold this machine's paths, which would otherwise end up in the project.
_INSTALLERS_FILES = ("RECORD", "INSTALLER", "REQUESTED", "direct_url.json", "uv_cache.json", "uv_build.json")


def make_wheel() -> tuple[str, bytes]:
    """The wheel's file name and content. This needs no network."""
    return _build() if IS_CHECKOUT else _repack()


def _build() -> tuple[str, bytes]:
    with tempfile.TemporaryDirectory(prefix="spout-") as scratch:  # setuptools would litter the checkout.
        try:
            for name in ("engine", "templates", "requirements"):
                shutil.copytree(ROOT / name, Path(scratch, name), ignore=shutil.ignore_patterns("__pycache__"))
            for name in ("pyproject.toml", "README.md", "LICENSE"):
                shutil.copy(ROOT / name, scratch)
        except FileNotFoundError as error:
            raise SetupError(f"Spout's wheel can't be built without {error.filename}. Use a whole checkout.") from None
        program = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
        variables = os.environ | {"SOURCE_DATE_EPOCH": "0"}  # File dates would make every build differ.
        done = subprocess.run(
            [sys.executable, "-P", "-c", program], cwd=scratch, env=variables, capture_output=True, text=True
        )
        if done.returncode:
            cause = done.stderr.strip().rpartition("\n")[2]
            raise SetupError(f"Spout's wheel could not be built, which needs setuptools 77 or later: {cause}")
        (wheel,) = Path(scratch).glob("dist/*.whl")
        return wheel.name, wheel.read_bytes()


def _repack() -> tuple[str, bytes]:
    """An installer keeps no wheel, but its record lists what was in it."""
    installed = next(iter(distributions(name="cog-spout", path=[str(PACKAGE.parent)])), None)
    if not (installed and installed.files):
        raise SetupError(f"{PACKAGE} has no record of its installation. Install cog-spout again with pip or uv.")
    info = f"cog_spout-{installed.version}.dist-info"
    files = {
        file.as_posix(): file.read_binary()
        for file in sorted(installed.files, key=lambda file: (file.parts[0] == info, file))
        if file.parts[0] in (PACKAGE.name, info) and file.suffix != ".pyc"
        if not (file.parts[0] == info and file.name in _INSTALLERS_FILES)
    }
    record, archive = io.StringIO(), io.BytesIO()
    rows = [(name, f"sha256={_digest(data)}", len(data)) for name, data in files.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (f"{info}/RECORD", "", "")])
    with zipfile.ZipFile(archive, "w") as wheel:
        for name, data in (files | {f"{info}/RECORD": record.getvalue().encode()}).items():
            entry = zipfile.ZipInfo(name)  # Its date is fixed, as a new one would invalidate Docker's layer.
            entry.external_attr = 0o100644 << 16
            wheel.writestr(entry, data, zipfile.ZIP_DEFLATED)
    return f"cog_spout-{installed.version}-py3-none-any.whl", archive.getvalue()


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).rstrip(b"=").decode()
