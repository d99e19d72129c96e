"""Cog's real server, on weights from a real S3 server."""

import pytest

from tests.support import models
from tests.support.buckets import KEY_ID, SECRET, seaweed
from tests.support.models import CHAT, assert_greedy
from tests.support.processes import Server


def answer_from(url, cache, variables):
    """Returns the server's log."""
    variables = variables | {"HF_HUB_OFFLINE": "1"}
    with Server("cog", "--port", "0", model=url, cache_dir=cache, variables=variables) as cog:
        chunks = cog.stream_text(CHAT)
        assert len(chunks) > 1
        assert_greedy("".join(chunks), CHAT)
        cog.process.terminate()
        assert cog.process.wait(40) == 0
        cog.assert_gone()
        assert SECRET not in cog.log and KEY_ID not in cog.log
        return cog.log


@pytest.fixture(scope="module")
def first_start(tmp_path_factory):
    """By the time that a test runs, the store has stopped."""
    cache = tmp_path_factory.mktemp("cache")
    with seaweed() as s3:
        url = s3.upload(models.fetch(models.SETTINGS["model"]), "chat/v1")
        return url, cache, s3.variables, answer_from(url, cache, s3.variables)


@pytest.mark.small_model
def test_cog_starts_from_a_bucket_with_an_empty_cache(first_start):
    url, cache, _, log = first_start
    assert f"Fetching {url} into {cache}" in log and "Downloaded" in log
    assert not list(cache.glob("models--*"))


@pytest.mark.slow
@pytest.mark.small_model
def test_it_starts_again_without_the_store_or_its_keys(first_start):
    url, cache, variables, _ = first_start
    assert "Fetching" not in answer_from(url, cache, variables | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""})
