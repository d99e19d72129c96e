"""A stand-in for the Hub that can be made to fail or to stop halfway. An id that isn't in `repos` gets `files`.

`faults` maps a method and a part of a path to what the next such requests get: a status, "drop" or "silence".
"""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

from .loopback import on_loopback
from .models import small_folder

COMMIT = "c" * 40
UNNEEDED = {"pytorch_model.bin": b"pickle", "onnx/model.onnx": b"onnx", "modeling.py": b"code", "README.md": b"text"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        repo = "/".join(path.removeprefix("/api/models").split("/")[1:3])
        files = self.server.repos.get(repo, self.server.files)
        self.server.paths.append(path)
        self.server.tokens.add(self.headers["Authorization"])
        for (method, part), faults in self.server.faults.items():
            if faults and method == self.command and part in path:
                return self.fail(faults.pop(0))
        for word, code in (("gated", "GatedRepo"), ("misspelt", "RepoNotFound"), ("no-such", "RevisionNotFound")):
            if word in path:
                return self.reply(403 if word == "gated" else 404, b"{}", {"X-Error-Code": code})
        if "/tree/" in path:  # As on some mirrors.
            return self.reply(404, b"{}")
        if path.startswith("/api/"):
            sizes = {name: self.server.listed_sizes.get(name, len(data)) for name, data in files.items()}
            siblings = [{"rfilename": name, "size": sizes[name]} for name in files]
            return self.reply(200, json.dumps({"id": repo, "sha": self.server.commit, "siblings": siblings}).encode())
        name = path.split("/", 5)[5]
        self.server.asked.add(name)
        if self.command == "GET":
            self.server.sent.append(name)
        start = int(self.headers.get("Range", "bytes=0-")[6:].partition("-")[0])
        headers = {"ETag": f'"{etag(name, files[name])}"', "X-Repo-Commit": self.server.commit}
        return self.reply(206 if start else 200, memoryview(files[name])[start:], headers)

    do_HEAD = do_GET

    def fail(self, fault):
        if fault == "silence":
            self.server.closing.wait()
        elif fault != "drop":
            self.reply(fault, b"{}")

    def reply(self, status, data, headers=None):
        with suppress(OSError):
            self.send_response(status)
            for name, value in {"Content-Length": len(data), **(headers or {})}.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(data[: len(data) // 2])
                if len(data) > self.server.pause_above:
                    self.server.halfway.set()
                    self.server.go_on.wait(60)
                self.wfile.write(data[len(data) // 2 :])

    def log_message(self, *_):
        pass


def etag(name, data):
    """The ends of a file tell its versions apart, and are quick to hash."""
    return hashlib.sha1(name.encode() + data[: 2**16] + data[-(2**16) :]).hexdigest()


def files_of(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def use_in_this_process(server, monkeypatch):
    """huggingface_hub has read its variables by now, so its constants are changed too."""
    endpoint = server.variables["HF_ENDPOINT"]
    monkeypatch.setenv("HF_TOKEN", server.variables["HF_TOKEN"])
    for name, value in {
        "ENDPOINT": endpoint,
        "HUGGINGFACE_CO_URL_TEMPLATE": endpoint + "/{repo_id}/resolve/{revision}/{filename}",
        "HF_HUB_DISABLE_XET": True,
        "HF_HUB_OFFLINE": False,
    }.items():
        monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)


@contextmanager
def hub(files=None):
    """By default, `files` are those of the small model."""
    with on_loopback(Handler) as server:
        server.files = files_of(small_folder()) | UNNEEDED if files is None else files
        server.commit, server.faults, server.sent, server.closing = COMMIT, {}, [], threading.Event()
        server.asked, server.tokens = set(), set()
        server.repos, server.listed_sizes, server.paths, server.pause_above = {}, {}, [], 10**8
        server.halfway, server.go_on = threading.Event(), threading.Event()
        server.variables = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_TOKEN": "hf_testsecret",
            "HF_HUB_DISABLE_XET": "1",
        }
        try:
            yield server
        finally:
            server.go_on.set()
            server.closing.set()
