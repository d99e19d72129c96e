"""obstore's client for a bucket, with the credentials that the service's own tools would find.

By itself, obstore reads no AWS profile, refuses an http:// endpoint, and doesn't follow a bucket to its region. Without
credentials it keeps asking a metadata address, even if told not to, and never tries the bucket as a public one.
"""

import os
import urllib.request
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

from obstore.store import GCSStore, S3Store

from ...request.bucket_url import Prefix
from ...request.types import Json
from .endpoint import aws_profile, endpoint, variable

Store = S3Store | GCSStore

_GOOGLE_CREDENTIALS = (
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_BEARER_TOKEN"),
    *("GOOGLE_SERVICE_ACCOUNT", "GOOGLE_SERVICE_ACCOUNT_PATH", "GOOGLE_SERVICE_ACCOUNT_KEY"),
)
_PROBE_SECONDS = 3
# obstore asks again 5 minutes before this runs out. botocore renews a role's keys when they have 10 to 15 minutes left.
_KEYS_LAST = timedelta(minutes=6)


class Stores:
    def __init__(self, prefix: Prefix) -> None:
        self._prefix, self._endpoint = prefix, endpoint(prefix.scheme)
        self._client: Json = {"allow_http": self._endpoint.lower().startswith("http://")}
        self._config = self._for_s3() if prefix.scheme == "s3" else self._for_google()

    @property
    def anonymous(self) -> bool:
        return self._config["skip_signature"]

    def open(self, timeouts: Json, retries: Json) -> Store:
        kind: Any = S3Store if self._prefix.scheme == "s3" else GCSStore
        return kind(self._prefix.bucket, client_options=self._client | timeouts, retry_config=retries, **self._config)

    def follow_region(self) -> bool:
        """Whether the bucket turned out to be in another region. S3 tells anyone, even as it refuses the request."""
        server = self._endpoint or f"https://s3.{self._config['region']}.amazonaws.com"
        request = urllib.request.Request(f"{server}/{self._prefix.bucket}", method="HEAD")
        try:
            with urllib.request.urlopen(request, timeout=_PROBE_SECONDS) as reply:
                region = reply.headers["x-amz-bucket-region"]
        except HTTPError as refusal:
            region = refusal.headers["x-amz-bucket-region"]
        except OSError:
            return False
        if region in (None, self._config["region"]):
            return False
        self._config["region"] = region
        return True

    def _for_s3(self) -> Json:
        profile = aws_profile()
        config: Json = {"region": variable("AWS_REGION", "AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"}
        if self._endpoint:
            config["aws_endpoint_url_s3"] = self._endpoint
        if (urlsplit(self._endpoint).hostname or "").endswith(".r2.cloudflarestorage.com"):
            config["region"] = "auto"  # R2 refuses the names of AWS's regions.
        if bundle := variable("AWS_CA_BUNDLE") or profile.get("ca_bundle"):
            self._client["root_certificate"] = Path(bundle).expanduser().read_bytes()
        if _is_on("AWS_SKIP_SIGNATURE"):
            return config | {"skip_signature": True}
        if variable("AWS_ACCESS_KEY_ID") and variable("AWS_SECRET_ACCESS_KEY"):  # obstore reads these itself.
            return config | {"skip_signature": False}
        provider = _aws_credentials()
        return config | {"skip_signature": not provider, "credential_provider": provider}

    def _for_google(self) -> Json:
        config: Json = {"base_url": self._endpoint} if self._endpoint else {}
        if _is_on("GOOGLE_SKIP_SIGNATURE"):
            return config | {"skip_signature": True}
        logged_in = os.path.isfile(os.path.expanduser("~/.config/gcloud/application_default_credentials.json"))
        return config | {"skip_signature": not (variable(*_GOOGLE_CREDENTIALS) or logged_in or _has_google_account())}


def _is_on(name: str) -> bool:
    return variable(name).lower() in ("1", "true", "yes", "on")


def _aws_credentials() -> Callable[[], Json] | None:
    """botocore knows profiles, single sign-on, and the roles of instances, containers and pods."""
    from botocore.session import Session

    credentials = Session().get_credentials()
    return credentials and partial(_current_keys, credentials)


def _current_keys(credentials: Any) -> Json:
    keys = credentials.get_frozen_credentials()
    return {
        "access_key_id": keys.access_key,
        "secret_access_key": keys.secret_key,
        "token": keys.token,
        "expires_at": datetime.now(UTC) + _KEYS_LAST,
    }


def _has_google_account() -> bool:
    """Whether this machine is in Google's cloud, and has a service account."""
    if _is_on("NO_GCE_CHECK"):
        return False
    host = variable("GCE_METADATA_HOST", "GCE_METADATA_ROOT") or "metadata.google.internal"
    url = f"http://{host}/computeMetadata/v1/instance/service-accounts/default/token"
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.addheaders = [("Metadata-Flavor", "Google")]
    with suppress(OSError), direct.open(url, timeout=_PROBE_SECONDS):
        return True
    return False
