"""A stand-in for S3 and for Google's XML API, which can be made to fail or to stop halfway.

It is also the metadata server of both clouds, and the proxy for any other host, so that no request leaves this machine.
`faults` maps a part of a URL to what the next such requests get: a status and a body, "drop" or "cut".
"""

import hashlib
import json
import os
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit
from xml.sax.saxutils import escape

from tests.support.buckets import ISOLATED, KEY_ID, SECRET
from tests.support.loopback import running

ROLE_KEY_ID, GOOGLE_TOKEN = "ROLEKEYID456", "dummy-google-token"
PAGE = 1000


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url, server = urlsplit(self.path), self.server
        if url.path.startswith(("/latest/", "/computeMetadata/")):
            return self.metadata(url.path)
        server.requests.append((unquote(self.path), self.headers))
        fault = next((faults.pop(0) for part, faults in server.faults.items() if faults and part in self.path), None)
        if fault == "drop":
            return None
        if isinstance(fault, tuple):
            return self.reply(fault[0], fault[1].encode())
        if server.region and f"/{server.region}/" not in self.headers.get("Authorization", ""):
            return self.reply(301, b"", {"x-amz-bucket-region": server.region})
        if key := unquote(url.path).lstrip("/").partition("/")[2]:
            return self.send_object(key, cut=fault == "cut")
        return self.send_listing(dict(parse_qsl(url.query)))

    do_HEAD = do_PUT = do_GET

    def do_CONNECT(self):
        self.server.elsewhere.append(self.path)
        self.reply(502, b"")

    def metadata(self, path):
        self.server.metadata_requests.append(path)
        keys = {"AccessKeyId": ROLE_KEY_ID, "SecretAccessKey": SECRET, "Token": "role-token"}
        answer = keys | {"Expiration": "2999-01-01T00:00:00Z", "access_token": GOOGLE_TOKEN, "expires_in": 3600}
        body = json.dumps(answer) if path.endswith(("/role", "/default/token")) else "role"
        self.reply(200 if self.server.has_role else 404, body.encode())

    def send_listing(self, query):
        prefix, start = query.get("prefix", ""), int(query.get("continuation-token", 0))
        below = (key.removeprefix(prefix).partition("/") for key in self.server.objects if key.startswith(prefix))
        keys = sorted({prefix + name + slash for name, slash, _ in below})
        parts = [f"<NextContinuationToken>{start + PAGE}</NextContinuationToken>"] * (len(keys) > start + PAGE)
        for key in sorted(keys[start : start + PAGE], key=lambda key: key.endswith("/") and key != prefix):
            if key.endswith("/") and key != prefix:
                parts.append(f"<CommonPrefixes><Prefix>{escape(key)}</Prefix></CommonPrefixes>")
            else:
                data = self.server.objects[key]
                parts.append(
                    f"<Contents><Key>{escape(key)}</Key><Size>{len(data)}</Size><ETag>{etag(data)}</ETag>"
                    "<LastModified>2026-01-01T00:00:00Z</LastModified></Contents>"
                )
        self.reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def send_object(self, key, cut):
        self.server.before_get(key)
        if (data := self.server.objects.get(key)) is None:
            return self.reply(404, b"<Code>NoSuchKey</Code>")
        if self.server.obeys_if_match and self.headers["If-Match"] not in (None, etag(data)):
            return self.reply(412, b"")
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        self.server.sent.append(key.rpartition("/")[2])
        headers = {"ETag": etag(data), "Content-Range": f"bytes {first}-{last}/{len(data)}"}
        headers["Last-Modified"] = "Thu, 01 Jan 2026 00:00:00 GMT"
        return self.reply(206, data[first : last + 1], headers, cut)

    def reply(self, status, data, headers=None, cut=False):
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data[: len(data) // 2] if cut else data)

    def log_message(self, *_):
        pass


def etag(data):
    return f'"{hashlib.sha1(data[: 2**16] + data[-(2**16) :]).hexdigest()}"'


class FakeStore(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.objects, self.faults, self.before_get = {}, {}, lambda key: None
        self.requests, self.sent, self.metadata_requests, self.elsewhere = [], [], [], []
        self.region, self.has_role, self.obeys_if_match = None, False, True
        host = f"127.0.0.1:{self.server_port}"
        self.endpoint = f"http://{host}"
        urls = ("AWS_ENDPOINT_URL", "GOOGLE_BASE_URL", "AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_METADATA_ENDPOINT")
        self.variables = (
            ISOLATED
            | {"AWS_ACCESS_KEY_ID": KEY_ID, "AWS_SECRET_ACCESS_KEY": SECRET}
            | dict.fromkeys((*urls, "HTTPS_PROXY", "https_proxy"), self.endpoint)
            | dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_IP", "GCE_METADATA_ROOT"), host)
        )

    def put(self, files, prefix, scheme="s3"):
        self.objects |= {f"{prefix}/{name}".lstrip("/"): data for name, data in files.items()}
        return f"{scheme}://models/{prefix}"

    @property
    def authorizations(self):
        return {headers["Authorization"] for _, headers in self.requests}


def fake_store():
    return running(FakeStore())


def use_only(variables, monkeypatch, home):
    """Hide this machine's own credentials and endpoints."""
    for name in [name for name in os.environ if name.startswith(("AWS_", "GOOGLE_", "GCE_", "STORAGE_EMULATOR"))]:
        monkeypatch.delenv(name)
    for name, value in (variables | {"HOME": str(home)}).items():
        monkeypatch.setenv(name, value)
