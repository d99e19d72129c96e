import anthropic
import openai
import pytest

from tests.support.apis import END, KEY, TEXT, THOUGHT, deployed


@pytest.fixture(scope="module")
def shared():
    with deployed() as app:
        yield app


@pytest.fixture
def app(shared):
    shared.script(THOUGHT + TEXT + END)
    return shared


@pytest.fixture(scope="package")
def roomy():
    with deployed("plain", context=2**18) as app:
        yield app


@pytest.fixture
def plain(roomy):
    """A model that neither thinks nor sees images."""
    roomy.script(TEXT + END)
    return roomy


@pytest.fixture(scope="package")
def gpt(roomy):
    options = {"api_key": KEY, "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{roomy.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="package")
def claude(roomy):
    with anthropic.Anthropic(
        base_url=roomy.url, api_key=KEY, max_retries=0, _strict_response_validation=True
    ) as client:
        yield client
