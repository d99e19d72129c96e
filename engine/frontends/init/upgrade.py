"""`spout init DIR --upgrade`: move a project to this Spout, and keep its owner's edits."""

import re

from ...errors import SetupError
from .folder import Folder
from .project import PINS_HEADING, RUNPOD_FILES, VENDOR, pinned_requirements, render
from .wheel import make_wheel

# The parts of each file that must suit the pins.
_VERSIONS = {
    "cog.yaml": (r"(?m)^  cuda: \S+", r"(?m)^  python_version: \S+", r"(?m)^  sdk_version: \S+", r"coglet==[\w.]+"),
    "Dockerfile": (r"nvidia/cuda:[\d.]+", r"cuda-compat-\d+-\d+"),
}


def upgrade_project(folder: Folder, runpod: bool) -> list[str]:
    """Returns the names of the files that changed. With `runpod`, a project that lacks the worker's files gets them."""
    requirements = folder.path / "requirements.txt"
    own, heading, _ = (requirements.read_bytes() if requirements.is_file() else b"").partition(PINS_HEADING.encode())
    if not heading:
        raise SetupError(f"{folder.path} is not from `spout init`: it has no requirements.txt with: {PINS_HEADING}")
    wheel, content = make_wheel()
    files = {f"{VENDOR}/{wheel}": content, requirements.name: own + pinned_requirements(wheel).encode()}
    if runpod:
        files |= {name: render(name).encode() for name in RUNPOD_FILES if not (folder.path / name).exists()}
    for name, patterns in _VERSIONS.items():
        if (folder.path / name).is_file():
            files[name], current = (folder.path / name).read_bytes(), render(name).encode()
            for pattern in map(str.encode, patterns):
                files[name] = re.sub(pattern, re.findall(pattern, current)[0], files[name])
    folder.contents = {
        name: data
        for name, data in files.items()
        if not (folder.path / name).is_file() or (folder.path / name).read_bytes() != data
    }
    folder.write()
    remove_other_wheels(folder, wheel)
    return list(folder.contents)


def remove_other_wheels(folder: Folder, wheel: str) -> None:
    for path in (folder.path / VENDOR).glob("cog_spout-*.whl"):
        if path.name != wheel:
            path.unlink()
