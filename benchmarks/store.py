"""One model's files on loopback, as much of a Hub and of an S3 bucket as a download needs, behind one slow link."""

import asyncio
import hashlib
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from xml.sax.saxutils import escape

from aiohttp import web

HUB_ID, BUCKET_URL = "bench/model", "s3://bench/model"
_COMMIT = "c" * 40
_MODIFIED = ("2026-01-01T00:00:00.000Z", "Thu, 01 Jan 2026 00:00:00 GMT")
_BLOCK = 2**18


class Store:
    def __init__(self, folder: Path, megabytes_a_second: float) -> None:
        self.files = {path.name: path for path in sorted(folder.iterdir()) if path.is_file()}
        self.url = ""
        self._rate = megabytes_a_second * 1e6
        self._link_free = 0.0

    @property
    def variables(self) -> dict[str, str]:
        hub = {"HF_ENDPOINT": self.url, "HF_TOKEN": "none", "HF_HUB_DISABLE_XET": "1", "HF_HUB_OFFLINE": "0"}
        bucket = {"AWS_ENDPOINT_URL_S3": self.url, "AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none"}
        return hub | bucket | {"AWS_EC2_METADATA_DISABLED": "true"}

    @asynccontextmanager
    async def serving(self) -> AsyncIterator[None]:
        app = web.Application()
        app.router.add_get(f"/api/models/{HUB_ID}/tree/{{rest:.*}}", self._tree)
        app.router.add_get(f"/api/models/{HUB_ID}{{rest:.*}}", self._repository)
        app.router.add_get(f"/{HUB_ID}/resolve/{{revision}}/{{name}}", self._file)
        app.router.add_get("/bench", self._bucket)
        app.router.add_get("/bench/model/{name}", self._file)
        runner = web.AppRunner(app, access_log=None)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        self.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
        try:
            yield
        finally:
            await runner.cleanup()

    def _sizes(self) -> dict[str, int]:
        return {name: path.stat().st_size for name, path in self.files.items()}

    async def _repository(self, _: web.Request) -> web.Response:
        siblings = [{"rfilename": name, "size": size} for name, size in self._sizes().items()]
        return web.json_response({"id": HUB_ID, "sha": _COMMIT, "siblings": siblings})

    async def _tree(self, _: web.Request) -> web.Response:
        sizes = self._sizes().items()
        return web.json_response([{"type": "file", "path": n, "size": size, "oid": _etag(n)} for n, size in sizes])

    async def _bucket(self, _: web.Request) -> web.Response:
        entries = "".join(
            f"<Contents><Key>model/{escape(name)}</Key><Size>{size}</Size><ETag>&quot;{_etag(name)}&quot;</ETag>"
            f"<LastModified>{_MODIFIED[0]}</LastModified></Contents>"
            for name, size in self._sizes().items()
        )
        return web.Response(text=f"<ListBucketResult>{entries}</ListBucketResult>", content_type="application/xml")

    async def _file(self, request: web.Request) -> web.StreamResponse:
        headers = {"X-Repo-Commit": _COMMIT, "Last-Modified": _MODIFIED[1]}
        if not (path := self.files.get(request.match_info["name"])):
            return web.Response(status=404, headers=headers | {"X-Error-Code": "EntryNotFound"})
        start, end, _ = request.http_range.indices(size := path.stat().st_size)
        headers |= {"ETag": f'"{_etag(path.name)}"', "Content-Length": str(end - start)}
        if ranged := "Range" in request.headers:
            headers["Content-Range"] = f"bytes {start}-{end - 1}/{size}"
        response = web.StreamResponse(status=206 if ranged else 200, headers=headers)
        await response.prepare(request)
        with path.open("rb") as file, suppress(ConnectionError):
            file.seek(start)
            while request.method == "GET" and (block := file.read(min(_BLOCK, end - file.tell()))):
                await self._wait_for_link(len(block))
                await response.write(block)
        return response

    async def _wait_for_link(self, size: int) -> None:
        """All connections share the link. It may catch up a little, as a sleep on busy cores ends late."""
        now = asyncio.get_running_loop().time()
        self._link_free = max(self._link_free, now - 0.05) + size / self._rate
        await asyncio.sleep(self._link_free - now)


def _etag(name: str) -> str:
    return hashlib.sha1(name.encode()).hexdigest()
