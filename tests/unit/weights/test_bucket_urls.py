"""Which names are buckets, and who may name one."""

import asyncio
from urllib.parse import quote

import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import RequestError, Settings, SetupError
from engine.frontends.cli.shareable import Shareable
from engine.request.bucket_url import Prefix, as_prefix, checked_prefix
from engine.weights.adapter_store import AdapterStore
from engine.weights.bucket.copies import repository
from engine.weights.fetch import prepare, settings_for
from engine.weights.lineage import names_match
from tests.support.buckets import KEY_ID, SECRET
from tests.support.repositories import adapter_files, model_files, write_files

PARTS = st.text("ab.@ #%-é:", min_size=1, max_size=4).filter(lambda part: part not in (".", ".."))
PATHS = st.lists(PARTS, max_size=3).map("/".join)
WITH_SECRETS = [
    f"s3://{KEY_ID}:{SECRET}@models/run",
    f"s3://{KEY_ID}:{quote(SECRET, safe='')}@models/run",
    f"gs://models/run?token={SECRET}",
    f"https://models.example/run?X-Amz-Credential={KEY_ID}",
]


@given(PATHS, PATHS, st.sampled_from(["", "/"]))
def test_each_prefix_has_one_name_and_its_own_folder_inside_the_cache(store, tmp_path, path, other, slash):
    prefix = as_prefix(f"s3://models/{path}{slash}")
    assert prefix == Prefix("s3", "models", path) == as_prefix(str(prefix))
    assert settings_for(Settings(), f"s3://models/{path}{slash}").model_name == str(prefix)
    folder = repository(tmp_path, prefix)
    assert folder.resolve().parents[1] == tmp_path / "spout/buckets"
    assert (folder == repository(tmp_path, Prefix("s3", "models", other))) == (path == other)


@pytest.mark.parametrize("url", ["s3://", "s3:///run", "s3://b:9000/run", "s3://b/a/../c", "s3://b/a//c", "az://b/c"])
def test_a_malformed_url_is_refused(url):
    with pytest.raises(SetupError, match="not a plain s3://BUCKET/PREFIX"):
        checked_prefix(url)


@pytest.mark.parametrize("url", WITH_SECRETS)
@pytest.mark.parametrize("setting", ["model", "base_model", "speculation", "loras"])
def test_a_url_with_a_secret_is_refused_and_not_repeated(tmp_path, url, setting):
    with pytest.raises(SetupError, match=f"SPOUT_{setting.upper()} is a URL") as refusal:
        Settings(**{"model": tmp_path, setting: {"one": url} if setting == "loras" else url})
    assert KEY_ID not in str(refusal.value) and SECRET[-8:] not in str(refusal.value)


@pytest.mark.parametrize("as_model", [True, False])
def test_nor_is_one_in_an_adapters_config(tmp_path, as_model):
    adapter = write_files(tmp_path / "adapter", adapter_files(WITH_SECRETS[0]))
    model = adapter if as_model else write_files(tmp_path / "model", model_files())
    with pytest.raises(SetupError, match="a URL") as refusal:
        prepare(Settings(model=model, loras={} if as_model else {"one": adapter}, cache_dir=tmp_path / "cache"))
    assert KEY_ID not in str(refusal.value)


def test_a_bucket_has_no_revisions(store):
    with pytest.raises(SetupError, match="a bucket has no revisions"):
        prepare(Settings(model="s3://models/run", revision="main"))


def test_a_report_names_the_service_and_neither_the_prefix_nor_the_keys(store):
    shareable = Shareable(Settings(model="s3://acme-private/run"))
    assert shareable.settings == {"model": "s3://(hidden)"}
    error = shareable.error(f"s3://acme-private/run at {store.endpoint} refused {KEY_ID} and {SECRET}")
    assert not any(private in error for private in ("acme", "127.0.0.1", KEY_ID, SECRET))


@pytest.mark.parametrize(
    ("trained_on", "served", "same"),
    [
        ("meta-llama/Llama-3.1-8B", "s3://models/mirror/llama-3.1-8b/", True),
        ("s3://models/llama", "s3://models/llama-awq/", True),
        ("s3://team-a/final", "s3://team-b/final", False),
        ("s3://models/one/final", "s3://models/two/final", False),
        ("s3://models/run@1", "s3://models/run@2", False),
        ("s3://models/hf", "s3://models/awq", False),
        ("s3://one", "s3://two", False),
    ],
)
def test_lineage_by_name(trained_on, served, same):
    assert names_match(trained_on, [served]) == same


def test_no_caller_can_have_a_bucket_read(store, tiny_hub, tmp_path):
    url = store.put(adapter_files("model"), "adapter")
    tiny_hub.repos["caller/adapter"] = adapter_files(store.put(model_files(), "other"))
    model = write_files(tmp_path / "model", model_files())
    settings = Settings(model=model, lora_sources="* s3://*", cache_dir=tmp_path / "cache")

    async def ask():
        adapters = AdapterStore(prepare(settings), settings.lora_sources, settings.hub_cache)
        refusals = dict.fromkeys([url, url.upper(), "gs://models/adapter", "s3:/models"], "is not an adapter of this")
        for name, refusal in (refusals | {"caller/adapter": "was trained on s3://models/other"}).items():
            with pytest.raises(RequestError, match=refusal):
                async with adapters.use(name):
                    pass
        await adapters.close()

    asyncio.run(ask())
    assert not store.requests
