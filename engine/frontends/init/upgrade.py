"""`spout init DIR --upgrade`: move a project to this Spout, and keep its owner's edits."""

import zipfile
from contextlib import suppress
from dataclasses import dataclass, field

from jinja2 import TemplateError

from ...request.errors import SetupError
from . import requirements
from .existing import read_deployment
from .folder import Folder
from .merge import merge, python_version
from .own_files import encode_like, read_text
from .project import DOCKERFILES, MANIFEST, Hosting, optional_files, render
from .release import BUILD_FILES, Release
from .requirements import MARKER, VENDOR
from .start_time import RUNPOD_LIMIT, RUNPOD_VARIABLE, estimate_start
from .wheel import make_wheel

_REQUIREMENTS = "requirements.txt"


@dataclass
class Upgrade:
    old: Release | None
    """`None` if the project's wheel is missing or unreadable."""
    new: Release
    changed: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return f"from {self.old or 'an unknown Spout'} to {self.new}"


def upgrade_project(folder: Folder, runpod: bool, serve: bool) -> Upgrade:
    """With `runpod` or `serve`, a project that lacks those files gets them."""
    texts = {name: read_text(path) for name in (_REQUIREMENTS, *BUILD_FILES) if (path := folder.path / name).is_file()}
    if not requirements.has_pins(texts.get(_REQUIREMENTS, "")):
        raise SetupError(f"{folder.path} is not from `spout init`: it has no {_REQUIREMENTS} with: {MARKER}")
    wheel, content = make_wheel()
    upgrade = Upgrade(_old_release(folder, texts[_REQUIREMENTS]), Release.from_wheel(wheel, content))

    merged = {}
    for name in filter(texts.__contains__, BUILD_FILES):
        merged[name], notes = merge(name, texts[name], upgrade.old, upgrade.new)
        upgrade.warnings += notes
    python = python_version(merged.get("cog.yaml", "")) or python_version(upgrade.new.files["cog.yaml"])
    merged[_REQUIREMENTS] = _requirements(texts[_REQUIREMENTS], wheel, str(python), upgrade)

    folder.contents = {
        name: encode_like(folder.path / name, text)
        for name, text in merged.items()
        if text.rstrip("\n") != texts[name].rstrip("\n")
    }
    missing = [name for name in optional_files(runpod, serve) if not (folder.path / name).exists()]
    folder.contents |= _added_files(folder, missing, upgrade)
    if "Dockerfile" in texts and RUNPOD_VARIABLE not in texts["Dockerfile"] and (folder.path / "handler.py").exists():
        upgrade.warnings += _missing_limit(folder)
    # The wheel comes last, so that an interrupted upgrade still finds the old one when it is run again.
    if not (path := folder.path / VENDOR / wheel).is_file() or path.read_bytes() != content:
        folder.contents[f"{VENDOR}/{wheel}"] = content
    folder.write()
    remove_other_wheels(folder, wheel)
    upgrade.changed = list(folder.contents)
    return upgrade


def _added_files(folder: Folder, names: list[str], upgrade: Upgrade) -> dict[str, bytes]:
    if not {*DOCKERFILES, MANIFEST} & set(names):  # The others don't depend on the model, so the Hub isn't asked.
        return {name: render(name).encode() for name in names}
    deployment = read_deployment(folder)
    hosting = Hosting(folder.path.name, deployment)
    if (model := deployment.model).unread:
        upgrade.warnings.append(f"{model.name} was not read, so sizes and time limits are guesses: {model.unread}.")
    if "Dockerfile" in names:
        upgrade.warnings += hosting.start.runpod_warnings()
    if MANIFEST in names:
        upgrade.warnings += hosting.manifest.warnings
    contents = {name: text.encode() for name, text in hosting.render(names).items()}
    if MANIFEST in names and (readme := folder.path / "README.md").is_file():
        (section,) = hosting.render(["README.serve.md"]).values()
        if section.partition("\n")[0] not in (text := read_text(readme)):
            contents["README.md"] = encode_like(readme, f"{text.rstrip()}\n\n{section}")
    return contents


def _missing_limit(folder: Folder) -> list[str]:
    """Earlier releases gave a RunPod worker no time limit."""
    with suppress(SetupError):
        start = estimate_start(read_deployment(folder))
        if start.allowed > RUNPOD_LIMIT and not start.is_guess:
            return [
                f"{start} RunPod gives up after {RUNPOD_LIMIT} s, so set {RUNPOD_VARIABLE}={start.allowed} "
                "in the endpoint's environment, and as an ENV in Dockerfile."
            ]
    return []


def _old_release(folder: Folder, text: str) -> Release | None:
    listed = requirements.listed_wheel(text)
    for path in sorted((folder.path / VENDOR).glob("cog_spout-*.whl"), key=lambda path: path.name != listed):
        # A clone without Git LFS can have a pointer file in the wheel's place.
        with suppress(zipfile.BadZipFile, FileNotFoundError, TemplateError):
            return Release.from_wheel(path.name, path.read_bytes())
    return None


def _requirements(text: str, wheel: str, python: str, upgrade: Upgrade) -> str:
    old, new = upgrade.old, upgrade.new
    above, below = requirements.own_parts(text, (old or new).pins, new.pins)
    if not old and "==" in below:
        raise SetupError(
            f"{VENDOR}/ has no readable wheel of the project's Spout, which tells its pins from yours. Restore it. "
            f'Or, in {_REQUIREMENTS}, move your own lines above "{MARKER}" and delete all below that line.'
        )
    if clashes := list(requirements.conflicts(above + below, old, new, python)):
        raise SetupError(
            f"The project can't move {upgrade}, and is unchanged. "
            f"Loosen or remove these lines of its {_REQUIREMENTS}: {'; '.join(clashes)}."
        )
    if old and old.pins["vllm"] != new.pins["vllm"]:
        before, above = above, requirements.repin_plugins(above, new.pins["vllm"])
        upgrade.warnings += [
            f"{was} was pinned for vLLM {old.pins['vllm']}, so {_REQUIREMENTS} now has {now}."
            for was, now in zip(before.split("\n"), above.split("\n"), strict=True)
            if was != now
        ]
    return above + requirements.pinned_requirements(wheel, new.pins) + below


def remove_other_wheels(folder: Folder, wheel: str) -> None:
    for path in (folder.path / VENDOR).glob("cog_spout-*.whl"):
        if path.name != wheel:
            path.unlink()
