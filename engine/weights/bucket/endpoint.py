"""Which server holds a bucket, by the variables and files that AWS's and Google's own tools read."""

import os
import re
from contextlib import suppress

from ...request.errors import SetupError
from ...request.types import Json

_VARIABLES = {
    "s3": ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"),
    "gs": ("GOOGLE_BASE_URL", "STORAGE_EMULATOR_HOST"),
}
_SERVER = re.compile(r"https?://[^\s/@?#]+(/[^\s@?#]*)?", re.IGNORECASE)


def variable(*names: str) -> str:
    """The first that is set. A value that was read from a file often ends in a newline."""
    return next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")


def endpoint(scheme: str) -> str:
    """It is empty for AWS or Google themselves. This needs neither credentials nor the network."""
    name = next(filter(variable, _VARIABLES[scheme]), "")
    url = variable(name) if name else aws_profile().get("endpoint_url", "") if scheme == "s3" else ""
    if name == "STORAGE_EMULATOR_HOST" and "://" not in url:
        url = f"http://{url}"
    if url and not _SERVER.fullmatch(url):
        raise SetupError(
            f"{name or 'endpoint_url in the AWS profile'} should be like https://example.com or http://minio:9000, "
            "with no credentials or query."
        )
    return url.rstrip("/")


def aws_profile() -> Json:
    """The chosen profile, with its settings for S3 on top. A broken one is reported when credentials are needed."""
    files = (
        variable("AWS_CONFIG_FILE") or "~/.aws/config",
        variable("AWS_SHARED_CREDENTIALS_FILE") or "~/.aws/credentials",
    )
    if not any(os.path.isfile(os.path.expanduser(file)) for file in files):  # botocore is slow to import.
        return {}
    from botocore.exceptions import BotoCoreError
    from botocore.session import Session

    with suppress(BotoCoreError):
        config = Session().full_config
        profile = config["profiles"].get(variable("AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default", {})
        return profile | config.get("services", {}).get(profile.get("services"), {}).get("s3", {})
    return {}
