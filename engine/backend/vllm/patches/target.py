"""A name inside vLLM that a patch depends on, and the check that it is still what the patch expects."""

import dis
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

_verified: set["Target"] = set()  # Each is checked once, as a patched target no longer has vLLM's signature.


class PatchError(RuntimeError):
    """Not a `SpoutError`, since a worker on another node may not have Spout to import."""


@dataclass(frozen=True)
class Target:
    path: str
    """`module:name` or `module:Class.name`."""
    parameters: str | None = None
    """A function's parameters, by name, where a last `...` stands for any more. None for an instance's attribute."""

    @property
    def name(self) -> str:
        return self.path.replace(":", ".").rpartition(".")[2]

    @property
    def owner(self) -> Any:
        return resolve_name(self.path.removesuffix(self.name)[:-1])

    def problem(self) -> str | None:
        try:
            owner = self.owner
        except (ImportError, AttributeError) as error:
            return f"{self.path} is missing ({error})"
        if self.parameters is None:
            return None if _has_attribute(owner, self.name) else f"{self.path} is missing"
        if not callable(function := getattr(owner, self.name, None)):
            return f"{self.path} is missing"
        found = ", ".join(inspect.signature(function).parameters)
        is_prefix = self.parameters.endswith("...") and f"{found}, ".startswith(self.parameters.removesuffix("..."))
        return (
            None if found == self.parameters or is_prefix else f"{self.path} takes ({found}), not ({self.parameters})"
        )

    def get(self) -> Any:
        check([self])
        return getattr(self.owner, self.name)

    def set(self, value: Any) -> None:
        check([self])
        setattr(self.owner, self.name, value)


def check(targets: Iterable[Target]) -> None:
    """Raise `PatchError` if a target has changed, since patching a name that vLLM dropped would fail silently."""
    from vllm import __version__

    unverified = [target for target in targets if target not in _verified]
    if problems := [problem for target in unverified if (problem := target.problem())]:
        raise PatchError(f"Spout doesn't fit vLLM {__version__}. Install the vLLM that it pins. {'; '.join(problems)}")
    _verified.update(unverified)


def _has_attribute(owner: type, name: str) -> bool:
    """Whether the class, or one of its methods, gives its instances this attribute."""
    for cls in owner.__mro__:
        if name in vars(cls) or name in inspect.get_annotations(cls):
            return True
        for method in filter(inspect.isfunction, vars(cls).values()):
            code = inspect.unwrap(method).__code__
            steps = dis.get_instructions(code) if name in code.co_names else ()
            if any(step.opname == "STORE_ATTR" and step.argval == name for step in steps):
                return True
    return False
