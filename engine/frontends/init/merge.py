"""Bring Spout's changes into a cog.yaml or Dockerfile that its owner may have edited."""

import re
from difflib import SequenceMatcher

from .release import Release

# These patterns precede the versions that must suit the pins. Such a version is updated even on an edited line.
_PYTHON = r"""\bpython_version: *["']?"""
_BEFORE_VERSIONS = (
    *(r"""(?<![\w/])cuda: *["']?""", _PYTHON, r"""\bsdk_version: *["']?"""),
    *("coglet==", "nvidia/cuda:", "cuda-compat-"),
)
_VERSION = r"(\d+(?:[.-]\d+)*)"
_QUOTES = "\"'"


def python_version(cog_yaml: str) -> str | None:
    match = re.search(rf"(?m)^[^#\n]*{_PYTHON}(\d+\.\d+)", cog_yaml)
    return match[1] if match else None


def merge(name: str, text: str, old: Release | None, new: Release) -> tuple[str, list[str]]:
    """The file's new text, and a warning for each of Spout's changes that the owner's edits prevented."""
    base, notes = (old or new).files.get(name, new.files[name]), []
    for before in _BEFORE_VERSIONS:
        pattern = re.compile(rf"(?m)^([^#\n]*?({before})){_VERSION}")
        was, now = _version(pattern, old), _version(pattern, new)
        if not now or was == now:
            continue
        text, base = _move(pattern, text, was, now), _move(pattern, base, was, now)
        notes += [
            f"{name} keeps your {key.rstrip(_QUOTES)}{version}, and this Spout is built for {now}."
            for _, key, version in pattern.findall(text)
            if version != now
        ]
    lines, missed = _apply_changes(_split(base), _split(new.files[name]), _split(text))
    notes += [f"{name} has an edit of yours where Spout now writes this, so add it yourself:\n{one}" for one in missed]
    return "".join(f"{line}\n" for line in lines), notes


def _version(pattern: re.Pattern[str], release: Release | None) -> str | None:
    match = pattern.search("".join(release.files.values())) if release else None
    return match[3] if match else None


def _move(pattern: re.Pattern[str], text: str, was: str | None, now: str) -> str:
    return pattern.sub(lambda match: match[1] + now if match[3] == was else match[0], text)


def _split(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n")


def _apply_changes(base: list[str], new: list[str], own: list[str]) -> tuple[list[str], list[str]]:
    """Apply each change from `base` to `new` where `own` still has the lines of `base`. Also return those left out."""
    trimmed = [line.rstrip() for line in own]
    blocks = SequenceMatcher(None, base, trimmed, autojunk=False).get_matching_blocks()
    place = {block.a + step: block.b + step for block in blocks for step in range(block.size)}
    # A file that shares few lines with Spout's is the owner's own work, and those lines match by chance.
    place = place | {-1: -1, len(base): len(own)} if 2 * len(place) > len(base) else {}
    merged, missed = list(own), list[str]()
    for kind, start, end, first, last in reversed(SequenceMatcher(None, base, new, autojunk=False).get_opcodes()):
        added = new[first:last]
        code = [line for line in added if line.strip() and not line.lstrip().startswith("#")]
        if kind == "equal" or (kind == "insert" and set(added) <= set(trimmed)):
            continue
        if kind == "insert" and start - 1 in place and start in place:
            merged[place[start - 1] + 1 : place[start - 1] + 1] = added
        elif kind != "insert" and start in place and trimmed[place[start] :][: end - start] == base[start:end]:
            merged[place[start] : place[start] + end - start] = added
        elif not set(code) <= set(trimmed):
            missed.insert(0, "\n".join(code))
    return merged, missed
