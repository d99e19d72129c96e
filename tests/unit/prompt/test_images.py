import asyncio
import base64
import hashlib
import io
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler
from urllib.parse import unquote

import pytest
from PIL import ExifTags, Image, ImageFile, ImageOps
from yarl import URL

from engine import RequestError
from engine.prompt import images
from engine.prompt.images import load_images
from engine.request.hosts import is_allowed
from engine.request.limits import MAX_IMAGE_BYTES, MAX_IMAGES, check_body_size, check_size, parse_json
from tests.support.loopback import on_loopback

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def flag(size=(64, 32)):
    """Blue, with a red top left quarter."""
    image = Image.new("RGB", size, BLUE)
    image.paste(RED, (0, 0, size[0] // 2, size[1] // 2))
    return image


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def data_url(data):
    return "data:image/png;base64," + base64.b64encode(data).decode()


def load(*sources, hosts=()):
    return asyncio.run(load_images(sources, hosts))


def corners(image):
    return [image.getpixel((image.width * x // 8, image.height * y // 8)) for y in (1, 7) for x in (1, 7)]


def assert_like(data, expected):
    image = load(data)[0].image
    assert (image.mode, image.size) == ("RGB", expected.size)
    assert corners(image) == [pytest.approx(colour, abs=12) for colour in corners(expected)]


PNG = saved(flag())


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        ("RGB", "JPEG", {"progressive": True}),
        ("CMYK", "JPEG", {}),
        ("RGB", "MPO", {"save_all": True, "append_images": [Image.new("RGB", (8, 8))]}),
        ("RGB", "WEBP", {}),
        ("RGB", "AVIF", {}),
        ("RGB", "BMP", {}),
        ("P", "PNG", {}),
        ("P", "GIF", {"save_all": True, "append_images": [Image.new("P", (64, 32))]}),
    ],
)
def test_formats(mode, kind, options):
    assert_like(saved(flag().convert(mode), kind, **options), flag())


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_rotation(kind, orientation):
    upright = flag()
    exif = upright.getexif()
    exif[ExifTags.Base.Orientation], exif[ExifTags.Base.ImageID] = orientation, "mine"
    expected = ImageOps.exif_transpose(upright)
    data = saved(flag(), kind, exif=exif.tobytes())
    assert_like(data, expected)
    image = load(data)[0].image
    assert not image.info and image.getexif().get(ExifTags.Base.Orientation, 1) == 1
    assert ExifTags.Base.ImageID not in image.getexif()


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_broken_exif_is_no_reason_to_refuse(kind):
    assert_like(saved(flag(), kind, exif=b"Exif\0\0not a directory"), flag())


@pytest.mark.parametrize(
    ("image", "options", "colour"),
    [
        (Image.new("RGBA", (8, 8), (0, 0, 0, 0)), {}, WHITE),
        (Image.new("RGBA", (8, 8), (255, 0, 0, 128)), {}, (255, 127, 127)),
        (Image.new("LA", (8, 8), (0, 0)), {}, WHITE),
        (Image.new("P", (8, 8), 0), {"transparency": 0}, WHITE),
        (Image.new("RGB", (8, 8), RED), {"transparency": RED}, WHITE),
        (Image.new("I;16", (8, 8), 100 * 257), {}, (100, 100, 100)),
        (Image.new("1", (8, 8), 1), {}, WHITE),
    ],
)
def test_alpha_and_depth(image, options, colour):
    assert load(saved(image, **options))[0].image.getpixel((4, 4)) == colour


def test_48_megapixels_are_decoded_at_a_quarter_of_their_size(monkeypatch):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    data, decoded, decode = saved(flag((8064, 6048)), "JPEG", exif=exif), set(), ImageFile.ImageFile.load
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.add(image.size) or decode(image))
    assert_like(data, flag((2000, 1500)).rotate(-90, expand=True))
    assert decoded == {(2016, 1512)}


def test_a_thin_image_keeps_a_row():
    assert load(saved(Image.new("P", (9000, 1))))[0].image.size == (2000, 1)


@pytest.mark.parametrize("side", [9000, 10_000, 20_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_too_many_pixels_are_refused_from_the_header(side):
    header = bytearray(saved(Image.new("RGB", (1, 1)), "BMP"))
    header[18:26] = side.to_bytes(4, "little") * 2
    with pytest.raises(RequestError, match="images: image 1 is past the limit of 80 megapixels"):
        load(bytes(header))


def test_count_and_bytes_are_checked_before_any_decoding():
    assert len(load(*[PNG] * MAX_IMAGES)) == MAX_IMAGES
    with pytest.raises(RequestError, match="images: has 17 items; the limit is 16"):
        load(*[b"junk"] * 17)
    with pytest.raises(RequestError, match="images: are past the limit of 24 MiB"):
        load(b"junk", bytes(MAX_IMAGE_BYTES))


def test_every_form_of_one_file_has_one_digest(tmp_path):
    data = PNG + b"\xfb\xff\xfe" * 3
    (path := tmp_path / "flag.png").write_bytes(data)
    wrapped = "DATA:;base64," + base64.encodebytes(data).decode()
    url_safe = "data:image/jpeg;name=a.jpg;base64," + base64.urlsafe_b64encode(data).decode().rstrip("=")
    assert {one.digest for one in load(data, path, data_url(data), wrapped, url_safe)} == {
        hashlib.sha256(data).hexdigest()
    }


def test_a_string_is_never_a_path(tmp_path):
    (path := tmp_path / "flag.png").write_bytes(PNG)
    for text in (str(path), path.as_uri()):
        with pytest.raises(RequestError, match="should be a data URL"):
            load(text)
    with pytest.raises(RequestError, match="can't be read from .*gone.png: No such file"):
        load(tmp_path / "gone.png")


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (b"", "is not a JPEG, PNG"),
        (saved(flag(), "EPS"), "is not a JPEG, PNG"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic" + bytes(64), "is HEIC"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic" + bytes(64), "is HEIC"),
        (PNG[:60], "is damaged or cut short"),
        (saved(flag((640, 480)), "JPEG")[:2000], "is damaged or cut short"),
        ("data:image/png;base64,é!", "is a data URL whose data is not base64"),
        ("http://[", "has a URL that is not valid"),
        ("https://", "(is at|has a URL)"),
    ],
    ids=range(9),
)
def test_bad_images_are_named_by_their_place(source, message):
    with pytest.raises(RequestError, match=f"images: image 2 {message}"):
        load(PNG, source)


def chat(part):
    return {"messages": [{"role": "user", "content": [part]}]}


def test_the_largest_image_fits_in_a_body_and_is_not_text():
    url = data_url(bytes(MAX_IMAGE_BYTES))
    for fields in ({"images": [url]}, chat({"type": "image_url", "image_url": {"url": url}}), chat({"image_url": url})):
        check_body_size(body := json.dumps(fields | {"prompt": "x" * 2**20}), "body")
        check_size(parse_json(body, "body"))
        with pytest.raises(RequestError, match="images: are past the limit of 24 MiB"):
            check_size(
                {"images": [data_url(bytes(10_000))]} | fields if "messages" in fields else {"images": [url] * 2}
            )
    for fields in ({"prompt": url}, chat({"type": "image_url", "text": url}), {"tools": [{"image_url": url}]}):
        with pytest.raises(RequestError, match="4 MiB of text"):
            check_size(fields)


@pytest.mark.parametrize(
    ("url", "allowed"),
    [
        ("https://photos.example/a.png", True),
        ("HTTP://Photos.Example:80/a.png", True),
        ("https://a.b.cdn.example/a.png", True),
        ("http://store.example:9000/a.png", True),
        ("http://[::1]:9000/a.png", True),
        ("https://store.example/a.png", False),
        ("https://photos.example:8443/a.png", False),
        ("https://cdn.example/a.png", False),
        ("https://mycdn.example/a.png", False),
        ("https://photos.example.other.example/a.png", False),
        ("https://photos.example@other.example/a.png", False),
        ("https://other.example%2f.cdn.example/a.png", False),
        ("ftp://photos.example/a.png", False),
    ],
)
def test_which_hosts_are_allowed(url, allowed):
    """Only the rule is asked. Nothing is fetched."""
    hosts = ["photos.example", "*.CDN.example", "store.example:9000", "[::1]:9000", "*"]
    assert is_allowed(URL(url, encoded=True), hosts) == allowed


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        route, _, target = self.path.partition("?")
        self.send_response({"/to": 302, "/loop": 307, "/gone": 404}.get(route, 200))
        self.send_header("Location", unquote(target) or self.path)
        if route in ("/large", "/short"):
            self.send_header("Content-Length", MAX_IMAGE_BYTES + 1 if route == "/large" else 10_000)
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(PNG)
            while route == "/endless":
                self.wfile.write(bytes(2**20))
            if route == "/stalls":
                self.server.stalled.set()
                self.rfile.read()
        self.server.left.set()

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    with on_loopback(Handler) as server:
        server.paths, server.stalled, server.left = [], threading.Event(), threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        yield server


@pytest.fixture
def server():
    with serving() as server:
        yield server


def test_urls_and_each_redirect_need_an_allowed_host(server):
    with serving() as other:
        for url, where in ((other.url, "is at"), (f"{server.url}/to?{other.url}/a", "redirects to")):
            with pytest.raises(RequestError, match=f"image 1 {where} {other.host}, which SPOUT_ALLOWED_HOSTS"):
                load(url, hosts=[server.host])
        assert other.paths == []
        urls = [f"{server.url}/to?{other.url}/a", f"{server.url}/to?/b", f"{other.url}/é b", f"{other.url}/a%2Cb?s=%2F"]
        assert {one.digest for one in load(*urls, hosts=[server.host, other.host])} == {load(PNG)[0].digest}
        assert other.paths == ["/a", "/%C3%A9%20b", "/a%2Cb?s=%2F"]


@pytest.mark.parametrize(
    ("route", "message"),
    [
        ("/gone?secret", "its host answered 404"),
        ("/short?secret", r"could not be fetched \(ClientPayloadError\)"),
        ("/loop", "redirects more than 5 times"),
        ("/to?file:///flag.png", "redirects to file"),
        ("/large", "past the limit of 24 MiB"),
        ("/endless", "past the limit of 24 MiB"),
    ],
)
def test_downloads_that_fail(server, route, message):
    with pytest.raises(RequestError, match=f"images: .*{message}") as error:
        load(server.url + route, hosts=[server.host])
    assert "secret" not in str(error.value)


def test_a_download_has_a_deadline(server, monkeypatch):
    monkeypatch.setattr(images, "MAX_IMAGE_SECONDS", 0.1)
    with pytest.raises(RequestError, match="didn't arrive within the limit"):
        load(f"{server.url}/stalls", hosts=[server.host])


def test_a_caller_that_leaves_closes_the_connection(server):
    async def leave():
        task = asyncio.create_task(load_images([f"{server.url}/stalls"], [server.host]))
        assert await asyncio.to_thread(server.stalled.wait, 60)
        task.cancel()
        assert await asyncio.to_thread(server.left.wait, 20)
        assert task.cancelled()

    asyncio.run(leave())
