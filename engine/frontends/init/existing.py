"""The settings and models of a project that is already there, as its predict.py names them."""

import ast
from contextlib import chdir, suppress
from pathlib import Path

from ...request.bucket_url import printable
from ...request.errors import SetupError
from ...request.types import Json
from ...settings import Settings
from ...weights.preview import Preview
from .deployment import Deployment, plan_deployment
from .folder import Folder


def read_deployment(folder: Folder) -> Deployment:
    """A model that can't be read, as in a clone without weights/, is marked unread and doesn't stop the caller."""
    values = project_settings(folder.path / "predict.py")
    flags = {name: value for name, value in values.items() if name in Settings.model_fields}
    with chdir(folder.path):
        if (
            "cache_dir" in flags
        ):  # The estimate looks there for baked weights, once the working folder has changed back.
            flags["cache_dir"] = Path(str(flags["cache_dir"])).absolute()
        settings = Settings(**flags)
        try:
            if not flags.get("model"):
                raise SetupError("SETTINGS in predict.py has no plain entry for it.")
            return plan_deployment(flags, Folder(folder.path))
        except SetupError as error:
            model = Preview(printable(str(flags.get("model") or "The model")), unread=str(error).rstrip("."))
            return Deployment(settings, {}, model, [model], "", {})


def project_settings(path: Path) -> Json:
    """The literal entries of SETTINGS. The file is not run, as it imports Cog and may do anything."""
    try:
        module = ast.parse(path.read_bytes())
    except FileNotFoundError:
        raise SetupError(f"{path.parent} is not from `spout init`: it has no predict.py.") from None
    except (SyntaxError, ValueError) as error:
        raise SetupError(f"{path} is not valid Python: {error}") from None
    values: Json = {}
    for node in module.body:
        match node:
            case ast.Assign([ast.Name("SETTINGS")], ast.Dict(keys, items)) | ast.AnnAssign(
                ast.Name("SETTINGS"), _, ast.Dict(keys, items)
            ):
                for key, item in zip(keys, items, strict=True):
                    with suppress(ValueError, TypeError):
                        values[ast.literal_eval(key) if key else ""] = ast.literal_eval(item)
    return values
