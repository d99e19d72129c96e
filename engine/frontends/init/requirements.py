"""A project's requirements.txt, which holds Spout's pins and its owner's lines."""

import re
from collections.abc import Iterator
from contextlib import suppress

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from .release import PLUGINS, Release, plugin_requirement

VENDOR = "vendor"
# `--upgrade` finds the heading by this text. If it changed, existing projects couldn't be upgraded.
MARKER = "# Spout and its pins."
PINS_HEADING = f"{MARKER} `spout init . --upgrade` replaces them, and keeps the lines that you add."

_HEADING = re.compile(rf"(?m)^[ \t]*{re.escape(MARKER)}.*\n?")
_WHEEL = re.compile(rf"(?m)^[ \t]*(?:\./)?{VENDOR}/(cog_spout-[^/\s]+\.whl)(?!\S).*\n?")


def pinned_requirements(wheel: str, pins: dict[str, str]) -> str:
    """Cog copies a wheel that is listed by its bare path, and can't follow `-r` to another file."""
    return "\n".join([PINS_HEADING, f"./{VENDOR}/{wheel}", *_lines(pins), ""])


def has_pins(text: str) -> bool:
    return bool(_HEADING.search(text))


def listed_wheel(text: str) -> str | None:
    return next(iter(_WHEEL.findall(text)), None)


def own_parts(text: str, *pin_sets: dict[str, str]) -> tuple[str, str]:
    """The owner's text above Spout's heading, and below it. The closest of `pin_sets` counts as Spout's lines."""
    above, below = _HEADING.split(_WHEEL.sub("", text), maxsplit=1)
    lines = below.rstrip("\n").split("\n") if below.strip() else []
    present = {line.strip() for line in lines}
    written = min(map(_lines, pin_sets), key=lambda pins: len(set(pins) - present))
    last, own = written[-1], []
    for line in lines:
        if line.strip() in written:
            written.remove(line.strip())  # A second such line is the owner's.
        elif last in written and line.startswith(last) and not _parse(line):
            own.append(line.removeprefix(last))  # `echo >>` joins its text to a last line that has no line end.
        else:
            own.append(line)
    return above, "".join(f"{line}\n" for line in own)


def repin_plugins(text: str, vllm: str) -> str:
    """Pin each of vLLM's plugins again, since `init` chose its version for the old vLLM."""
    pattern = rf"(?m)^({'|'.join(PLUGINS.values())})==[\w.+]+$"
    return re.sub(pattern, lambda match: plugin_requirement(match[1], vllm), text)


def conflicts(own: str, old: Release | None, new: Release, python: str) -> Iterator[str]:
    """Each of the owner's lines that rules out one of the new pins. `python` is the image's version, like 3.12."""
    pins, earlier = (
        {canonicalize_name(name): version for name, version in one.pins.items()} if one else {} for one in (new, old)
    )
    image = {"python_version": python, "python_full_version": f"{python}.0", "platform_machine": "x86_64", "extra": ""}
    for line in re.sub(r"(?m)(^|[ \t])#.*", "", own).replace("\\\n", " ").split("\n"):
        wanted = _parse(line)
        if not wanted or (wanted.marker and not wanted.marker.evaluate(image)):
            continue
        name = canonicalize_name(wanted.name)
        if name in pins and not wanted.specifier.contains(pins[name], prereleases=True):
            before = f", and was {earlier[name]}" if earlier.get(name, pins[name]) != pins[name] else ""
            yield f"{_without_options(line)} (Spout's {name} is {pins[name]}{before})"


def _lines(pins: dict[str, str]) -> list[str]:
    return [f"{name}=={version}" for name, version in pins.items()]


def _without_options(line: str) -> str:
    return re.split(r"\s(?:#|--)", line)[0].strip()


def _parse(line: str) -> Requirement | None:
    """`None` for an option, a path or a bare URL, which name no version."""
    with suppress(InvalidRequirement):
        return Requirement(_without_options(line))
    return None
