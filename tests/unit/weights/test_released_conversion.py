"""An EXL2 conversion of format 1, as commit f60c6dd wrote it, must be found and used as it is.

Don't bring tests/samples/converted_v1 up to date: if it fails, every user converts their model again.
"""

import hashlib
import shutil

import pytest

from engine import Settings
from engine.weights.fetch import prepare
from tests.support.hub import files_of
from tests.support.models import ROOT
from tests.support.repositories import cache_as_runpod, write_files

SAMPLE = ROOT / "tests/samples/converted_v1"
SOURCE = files_of(SAMPLE / "source")
CONVERTED = SAMPLE / "exl2-v1-53cdf92d88b45608"


def from_the_hub(cache):
    """A model in the Hub's cache, and the name of its conversion, which follows the names of its blobs."""
    snapshot = cache_as_runpod(cache, "acme/model", SOURCE)
    (blobs := snapshot.parents[1] / "blobs").mkdir()
    for name, data in SOURCE.items():
        (snapshot / name).symlink_to((snapshot / name).replace(blobs / hashlib.sha256(data).hexdigest()))
    return "acme/model", CONVERTED.name


def from_a_folder(cache):
    """A folder, and the name that format 1 gives its conversion, which follows its files' paths and times."""
    folder, digest = write_files(cache.parent.resolve() / "model", SOURCE), hashlib.sha256()
    for name in ("output.safetensors", "config.json", "tokenizer.json"):
        status = (folder / name).stat()
        digest.update(repr((name, status.st_size, (folder / name, status.st_mtime_ns))).encode())
    return folder, f"exl2-v1-{digest.hexdigest()[:16]}"


@pytest.mark.parametrize("source", [from_the_hub, from_a_folder])
def test_a_released_conversion_is_used_unchanged(source, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("engine.weights.convert._write", lambda *_: pytest.fail("It was converted again."))
    model, name = source(cache := tmp_path / "cache")
    converted = shutil.copytree(CONVERTED, cache / "spout/converted" / name)
    prepared = prepare(Settings(model=model, cache_dir=cache))
    assert (prepared.folder, prepared.files) == (converted, [converted / "model-00001.safetensors"])
    assert files_of(converted) == files_of(CONVERTED)


def test_a_new_conversion_of_that_name_has_the_same_files(tmp_path):
    model, _ = from_a_folder(cache := tmp_path / "cache")
    assert files_of(prepare(Settings(model=model, cache_dir=cache)).folder) == files_of(CONVERTED)
