"""Where Spout's own files are, in a checkout or an installed wheel, and how a project imports them."""

from pathlib import Path

PACKAGE = Path(__file__).resolve().parents[2]
# The wheel has requirements/ and templates/ inside the package, and a checkout has them beside it.
IS_CHECKOUT = not (PACKAGE / "requirements").is_dir()
ROOT = PACKAGE.parent if IS_CHECKOUT else PACKAGE
GPU_REQUIREMENTS = ROOT / "requirements/gpu.txt"
TEMPLATES = ROOT / "templates"


def import_path(scratch: Path) -> Path:
    """Prepare an empty folder for PYTHONPATH. A project imports `spout`, which a checkout calls `engine`."""
    if IS_CHECKOUT:
        for name, target in (("spout", PACKAGE), ("templates", TEMPLATES), ("requirements", GPU_REQUIREMENTS.parent)):
            (scratch / name).symlink_to(target)
    return scratch
