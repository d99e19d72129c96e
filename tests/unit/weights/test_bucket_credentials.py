"""Each usual way to give credentials and an endpoint, judged by the request that the store receives."""

import base64
import json
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from engine import Settings, SetupError
from engine.request.bucket_url import as_prefix
from engine.weights.bucket.endpoint import endpoint
from engine.weights.bucket.reader import reading
from engine.weights.bucket.stores import Stores
from engine.weights.fetch import prepare
from tests.support.buckets import KEY_ID, SECRET
from tests.support.repositories import SHARDS, model_files, write_files

from .fake_store import GOOGLE_TOKEN, ROLE_KEY_ID


def headers_sent(store, scheme="s3"):
    with reading(as_prefix(store.put({"config.json": b"{}"}, "run", scheme))) as reader:
        assert reader.names == ["config.json"]
    assert not store.elsewhere
    return store.requests[-1][1]


@pytest.fixture
def no_keys(store, monkeypatch):
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def use_config(text, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_CONFIG_FILE", str(write_files(tmp_path, {"config": text.encode()}) / "config"))
    monkeypatch.setenv("AWS_PROFILE", "work")


def test_variables_with_a_pasted_newline(store, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"{store.endpoint}/for-other-services")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{store.endpoint}/\n")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "session\n")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-west-3")
    headers = headers_sent(store)
    assert f"={KEY_ID}/" in headers["Authorization"] and "/eu-west-3/" in headers["Authorization"]
    assert headers["x-amz-security-token"] == "session"


def test_a_profile_gives_keys_a_region_and_an_endpoint(store, no_keys, monkeypatch, tmp_path):
    keys = json.dumps({"Version": 1, "AccessKeyId": "FROMPROFILE", "SecretAccessKey": SECRET})
    script = write_files(tmp_path, {"keys.py": f"print({keys!r})".encode()}) / "keys.py"
    profile = f"[profile work]\nregion = ap-south-1\nservices = own\ncredential_process = {sys.executable} {script}\n"
    use_config(f"{profile}[services own]\ns3 =\n  endpoint_url = {store.endpoint}\n", tmp_path, monkeypatch)
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    assert endpoint("s3") == store.endpoint
    signature = headers_sent(store)["Authorization"]
    assert "=FROMPROFILE/" in signature and "/ap-south-1/" in signature


def test_a_missing_profile_is_named(store, no_keys, monkeypatch, tmp_path):
    use_config("[profile other]\n", tmp_path, monkeypatch)
    with pytest.raises(SetupError, match=r"could not be loaded \(ProfileNotFound\)"):
        headers_sent(store)


def test_an_instances_role(store, no_keys, monkeypatch):
    store.has_role = True
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")  # Its address is the stand-in's.
    assert f"={ROLE_KEY_ID}/" in headers_sent(store)["Authorization"]


def test_a_bucket_in_another_region_is_followed(store, tmp_path):
    store.region = "eu-north-1"
    prepared = prepare(Settings(model=store.put(model_files(), "run"), cache_dir=tmp_path))
    assert [path.name for path in prepared.files] == SHARDS


@pytest.mark.parametrize(("scheme", "advice"), [("s3", "AWS_ACCESS_KEY_ID"), ("gs", "GOOGLE_APPLICATION_CREDENTIALS")])
def test_without_credentials_a_bucket_is_tried_once_as_a_public_one(store, no_keys, scheme, advice):
    store.faults["list-type"] = [(403, "<Code>AccessDenied</Code>")]
    with pytest.raises(SetupError, match=f"No credentials were found .* not public .* Set {advice}"):
        headers_sent(store, scheme)
    assert len(store.requests) == 1 and store.authorizations == {None}
    assert len(store.metadata_requests) == (scheme == "gs")


def test_a_refusal_that_quotes_the_credentials_is_not_repeated(store):
    body = f"<Code>InvalidToken</Code><AWSAccessKeyId>{KEY_ID}</AWSAccessKeyId><Token-0>{SECRET}</Token-0>"
    store.faults["list-type"] = [(400, body)]
    with pytest.raises(SetupError, match=r"were refused .* \(400 InvalidToken\)") as refusal:
        headers_sent(store)
    assert KEY_ID not in str(refusal.value) and SECRET not in str(refusal.value)


@pytest.mark.parametrize("value", ["127.0.0.1:{port}", "http://user:hunter2@127.0.0.1:{port}"])
def test_a_malformed_endpoint_is_refused_and_not_repeated(store, monkeypatch, value):
    monkeypatch.setenv("AWS_ENDPOINT_URL", value.format(port=store.server_port))
    with pytest.raises(SetupError, match="AWS_ENDPOINT_URL should be like") as refusal:
        headers_sent(store)
    assert "hunter2" not in str(refusal.value)


def test_a_model_from_google_with_a_service_accounts_file(store, monkeypatch, tmp_path):
    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    account = {
        "type": "service_account",
        "private_key": key.decode(),
        "private_key_id": "1",
        "client_email": "a@b.test",
    }
    (tmp_path / "key.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    prepared = prepare(Settings(model=store.put(model_files(), "a run/v@2", "gs"), cache_dir=tmp_path / "cache"))
    assert {path.name: path.read_bytes() for path in prepared.folder.iterdir()} == model_files()
    for token in store.authorizations:
        assert json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))["iss"] == "a@b.test"
    assert not store.metadata_requests and not store.elsewhere


def test_a_broken_file_of_googles_is_not_quoted(store, monkeypatch, tmp_path):
    (tmp_path / "key.json").write_text(json.dumps({"type": SECRET}))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    with pytest.raises(SetupError, match="could not be loaded .* GOOGLE_APPLICATION_CREDENTIALS") as refusal:
        headers_sent(store, "gs")
    assert SECRET not in str(refusal.value)


def test_a_google_machines_account_and_the_emulators_variable(store, monkeypatch):
    store.has_role = True
    monkeypatch.delenv("GOOGLE_BASE_URL")
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{store.server_port}")
    assert headers_sent(store, "gs")["Authorization"] == f"Bearer {GOOGLE_TOKEN}"


@pytest.mark.parametrize(("url", "region"), [("", "eu-west-1"), ("https://account.r2.cloudflarestorage.com", "auto")])
def test_r2_gets_its_own_region_whatever_is_set_for_aws(store, monkeypatch, url, region):
    monkeypatch.setenv("AWS_ENDPOINT_URL", url)
    monkeypatch.setenv("AWS_REGION", "eu-west-1")
    assert Stores(as_prefix("s3://models/run")).open({}, {}).config["region"] == region  # It sends no request.
