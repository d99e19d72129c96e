import pytest

from tests.support.runners import RUNNERS, cog_on


@pytest.fixture(scope="package", params=RUNNERS)
def cog(request):
    """A test in this folder that takes `cog` runs once on each model runner."""
    with cog_on(request.param) as server:
        yield server
