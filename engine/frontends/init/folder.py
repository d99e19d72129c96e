"""A project's folder: what is to go into it, and writing that without losing anything."""

import os
import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from ...request.errors import SetupError
from ...weights.download import is_small_file

# .dockerignore keeps these out of the image.
IGNORED = (".git", ".venv", ".env", "__pycache__")
_WEIGHTS = (".safetensors", ".bin")


class Folder:
    """Nothing is written before `write`, so a refusal leaves no half-written project."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser().resolve()
        if self.path.exists() and not self.path.is_dir():
            raise SetupError(f"{path} is a file. Name a folder for the project.")
        self.contents: dict[str, bytes] = {}
        self._copies: dict[str, Path] = {}
        self._copied: dict[Path, str] = {}
        self._places: list[str] = []
        self._in_place: set[str] = set()

    def relative(self, path: Path) -> str | None:
        """The path relative to the project, or `None` if the image won't have it."""
        real = path.expanduser().resolve()
        if not real.is_relative_to(self.path) or {*IGNORED, ".cog"} & set(real.relative_to(self.path).parts):
            return None
        return f"./{real.relative_to(self.path).as_posix()}".removesuffix("/.")

    def keep(self, sources: Iterable[Path]) -> None:
        """Reserve the paths of sources that are already in the project, so that no copy overwrites them."""
        self._in_place.update(filter(None, map(self.relative, sources)))

    def include(self, source: Path, files: list[Path], under: str) -> str:
        """The project's path for a file, or for a folder with these files. What the image would lack is copied."""
        # A link must be relative and stay inside the project, or it would dangle in the image.
        if (own := self.relative(source)) and not any(map(self._would_dangle, files)):
            return own
        if (real := source.resolve()) not in self._copied:
            if not self.relative(self.path / under):
                raise SetupError(f"{self.path / under} is a link out of the project, which the image can't follow.")
            name = re.sub(r"[^\w.-]+", "-", Path(os.path.abspath(source)).name).lstrip(".") or "model"
            while self._is_taken(f"./{under}/{name}"):
                name = f"other-{name}"
            self._copied[real] = f"./{under}/{name}"
            self.replace(self._copied[real], source, files)
        return self._copied[real]

    def replace(self, place: str, source: Path, files: list[Path]) -> None:
        """Copy a file, or these files of a folder, over whatever the project has at `place`."""
        self._places.append(place)
        self._copies |= {str(Path(place, file.relative_to(source))): file for file in files}

    def _is_taken(self, place: str) -> bool:
        others = [*self._in_place, *self._places]
        return (self.path / place).is_symlink() or any(f"{other}/".startswith(f"{place}/") for other in others)

    def _would_dangle(self, file: Path) -> bool:
        return file.is_symlink() and (file.readlink().is_absolute() or not self.relative(file))

    @property
    def copied_bytes(self) -> int:
        return sum(source.stat().st_size for source in self._copies.values())

    def check_free(self, names: Iterable[str]) -> None:
        places = [*names, *(name.removeprefix("./") for name in self._places)]
        if taken := [name for name in places if os.path.lexists(self.path / name)]:
            raise SetupError(
                f"{self.path} already has {', '.join(taken)}. To overwrite, add --force. "
                "To keep your edits, use --upgrade for a newer Spout, or --refresh for newer weights."
            )

    def write(self) -> None:
        nearest = next(folder for folder in (self.path, *self.path.parents) if folder.exists())
        if (lacking := self.copied_bytes - shutil.disk_usage(nearest).free) > 0:
            raise SetupError(f"The disk of {self.path} lacks {lacking / 2**30:.1f} GiB for a copy of the weights.")
        if folders := [name for name in [*self._copies, *self.contents] if (self.path / name).is_dir()]:
            raise SetupError(f"{self.path / folders[0]} is a folder, where a file must go. Move it away.")
        # Every file is written in full before any is replaced, so a failure leaves the old ones as they were.
        partials: dict[Path, Path] = {}
        try:
            for name, source in (self._copies | self.contents).items():
                path = self.path / name
                path.parent.mkdir(parents=True, exist_ok=True)
                partial = partials[path] = path.with_name(f".{path.name}.{os.getpid()}.partial")
                partial.write_bytes(source) if isinstance(source, bytes) else shutil.copyfile(source, partial)
            for path in self._stale() - partials.keys():
                path.unlink()
            for path, partial in partials.items():
                partial.replace(path)  # This replaces a link instead of writing through it.
        finally:
            for partial in partials.values():
                partial.unlink(missing_ok=True)

    def _stale(self) -> set[Path]:
        """The files of an earlier copy that vLLM would load along with the new ones."""
        # A .pt file is a trainer's state, unless the weights themselves have that form.
        weights = (*_WEIGHTS, ".pt") if any(name.endswith(".pt") for name in self._copies) else _WEIGHTS
        return {
            path
            for place in self._places
            for pattern in ("*", "additional_chat_templates/*")
            for path in (self.path / place).glob(pattern)
            if (path.name.endswith(weights) or is_small_file(path.name, False)) and not path.is_dir()
        }
