"""The steps of `spout init`, and what it prints."""

import logging
import shlex
from pathlib import Path

from ...request.errors import SetupError
from ...request.types import Json
from ...weights.sizing import GIB
from .advice import Advice, advise
from .deployment import plan_deployment
from .folder import Folder
from .project import COG_FILES, MANIFEST, Hosting, optional_files, project_files
from .refresh import refresh_project
from .requirements import VENDOR
from .upgrade import remove_other_wheels, upgrade_project
from .wheel import make_wheel

log = logging.getLogger("spout")


def init(
    flags: Json,
    folder: str | Path,
    runpod: bool = False,
    force: bool = False,
    upgrade: bool = False,
    refresh: bool = False,
    serve: bool = False,
) -> int:
    """Write a project with these settings into `folder`, or upgrade or refresh the one that is there."""
    if refresh and (runpod or serve or force or upgrade):
        raise SetupError("--refresh only copies files. Run --upgrade, --runpod, --serve or --force by itself.")
    if upgrade and flags:
        raise SetupError(
            "--upgrade changes only Spout and its pins. To change a setting, edit predict.py. "
            "To copy newer weights, use --refresh."
        )
    try:
        if refresh:
            copies, warnings = refresh_project(flags, Folder(folder))
            for copy in copies:
                print(f"Copied {copy.source} to {copy.place}.")
        elif upgrade:
            warnings = _upgrade(Folder(folder), runpod, serve)
        else:
            advice, hosting = _create(flags, Folder(folder), runpod, serve, force)
            _report(advice, hosting, str(folder), serve)
            warnings = advice.warnings + hosting.start.replicate_warnings()
            warnings += hosting.start.runpod_warnings() * runpod + hosting.manifest.warnings * serve
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(f"Could not write the project in {folder}: {error}") from None
    for warning in warnings:
        log.warning("Warning: %s", warning)
    return 0


def _upgrade(folder: Folder, runpod: bool, serve: bool) -> list[str]:
    upgrade = upgrade_project(folder, runpod, serve)
    if upgrade.changed:
        if str(upgrade.old) != str(upgrade.new):
            print(f"Moved the project {upgrade}.")
        print(f"Updated {', '.join(upgrade.changed)}.")
    else:
        print(f"The project already has this {upgrade.new}.")
    return upgrade.warnings


def _create(flags: Json, folder: Folder, runpod: bool, serve: bool, force: bool) -> tuple[Advice, Hosting]:
    if (runpod or serve) and not force and (folder.path / "predict.py").exists():
        added = " --runpod" * runpod + " --serve" * serve
        raise SetupError(
            f"{folder.path} already has a project. To add to it and keep your edits, give only --upgrade{added}. "
            "To overwrite it, add --force."
        )
    if not force:  # Refuse now, so that the user doesn't first wait for the Hub.
        folder.check_free([*COG_FILES, *optional_files(runpod, serve)])
    deployment = plan_deployment(flags, folder, serve)
    advice, hosting = advise(deployment), Hosting(folder.path.name, deployment)
    wheel, content = make_wheel()
    texts = project_files(hosting, deployment, advice, wheel, runpod, serve)
    try:
        folder.contents = {f"{VENDOR}/{wheel}": content} | {name: text.encode() for name, text in texts.items()}
    except UnicodeEncodeError:
        raise SetupError("A setting or a path holds bytes that are not UTF-8, which predict.py can't.") from None
    if not force:
        folder.check_free(folder.contents)
    if folder.copied_bytes > GIB / 10:
        log.info("Copying %.1f GiB into the project, as its image holds nothing else.", folder.copied_bytes / GIB)
    folder.write()
    if force:
        remove_other_wheels(folder, wheel)
    return advice, hosting


def _report(advice: Advice, hosting: Hosting, folder: str, serve: bool) -> None:
    print(f"Wrote a Cog project in {folder}. {advice.summary}".strip())
    if advice.rows:
        print("These are estimates from its config:\n")
        for gpu, context, cache in advice.rows:
            print(f"  {gpu:<24}{context:>10}{cache:>25}".rstrip())
    for note in filter(None, (advice.saving, advice.sampling)):
        print(f"\n{note}")
    print(f"\n{hosting.start}\nAllow it {hosting.start.allowed} s, as the project's files and commands do.")
    if serve:
        print(f"\nDockerfile.serve runs `spout serve`, and {MANIFEST} puts two replicas behind a router.")
        print(hosting.manifest)
    print(f"\nTry it without Docker. Its README.md says how to push it.\n\n  cd {shlex.quote(folder)} && spout cog\n")
