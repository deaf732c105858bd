"""The store's part in images. Every fetch goes to the test's own server on 127.0.0.1."""

import asyncio
import io
import socket
import struct
import zlib
from ipaddress import ip_address

import pytest
from PIL import Image, ImageOps

from graft_store.errors import ImageError
from graft_store.images import fetcher
from graft_store.images.addresses import may_connect
from graft_store.images.inspection import inspect_image
from graft_store.settings import ImageSettings
from harness.image_files import files_as_people_send_them, noise, saved
from harness.image_host import image_host

FILES = files_as_people_send_them()
PNG = saved(noise())
CLOSED = """0.0.0.0 10.0.0.1 100.64.0.1 100.100.100.200 127.0.0.1 127.255.0.1 168.63.129.16 169.254.169.254
    172.16.0.1 192.0.0.192 192.168.1.1 198.18.0.1 224.0.0.1 240.0.0.1 255.255.255.255 :: ::1 ::10.0.0.1
    ::ffff:127.0.0.1 ::ffff:169.254.169.254 64:ff9b::10.0.0.1 64:ff9b:1::8.8.8.8 2001::1 2001:db8::1
    2002:7f00:1:: fd00:ec2::254 fe80::1%eth0 fec0::1 ff0e::1"""
PUBLIC = "8.8.8.8 172.32.0.1 2606:4700::1111 ::ffff:8.8.8.8 64:ff9b::8.8.8.8"


def allowed(addresses, **settings):
    return [each for each in addresses.split() if may_connect(ip_address(each), ImageSettings(**settings))]


def test_only_public_addresses_and_named_networks_are_allowed():
    assert allowed(f"{CLOSED} {PUBLIC}") == PUBLIC.split()
    assert allowed(PUBLIC, from_public_addresses=False) == []
    named = allowed(f"{CLOSED} {PUBLIC}", from_public_addresses=False, networks=["10.0.0.0/8", "::1"])
    assert named == ["10.0.0.1", "::1", "64:ff9b::10.0.0.1"]


@pytest.fixture
def host():
    with image_host() as host:
        yield host


@pytest.fixture
def fetch(tmp_path):
    def fetch(url, **settings):
        file = tmp_path / "image"
        file.write_bytes(b"left by a store that died" * 1000)
        settings = ImageSettings(**{"networks": ["127.0.0.1"], "from_public_addresses": False} | settings)
        try:
            asyncio.run(fetcher.ImageFetcher(settings).fetch(url, file))
        except ImageError as error:
            assert "secret" not in str(error)
            return str(error)
        return file.read_bytes()

    return fetch


@pytest.fixture
def lookups(monkeypatch):
    """Gives the host a name. Any name but that is unknown."""
    look_up, names = socket.getaddrinfo, []

    def own_look_up(name, *rest, **options):
        names.append(name)
        if name not in ("pictures.test", "127.0.0.1"):
            raise socket.gaierror
        return look_up("127.0.0.1", *rest, **options)

    monkeypatch.setattr(socket, "getaddrinfo", own_look_up)
    return names


def redirect(host, path, location):
    return host.publish(path, status=302, headers={"Location": location, "Set-Cookie": "caller=first"})


def test_a_fetch_follows_redirects_under_its_hosts_name_and_keeps_no_cookie(
    host, fetch, lookups, monkeypatch
):
    monkeypatch.setenv("HTTP_PROXY", f"http://127.0.0.1:{host.port}")
    host.publish("/0?key=a%2Fb", PNG)
    urls = [redirect(host, f"/{hops + 1}?key=a%2Fb", f"{hops}?key=a%2Fb") for hops in range(6)]
    assert fetch(urls[4].replace("127.0.0.1", "pictures.test")) == PNG
    assert {(headers["Host"], headers["Cookie"]) for _, headers in host.requests} == {
        (f"pictures.test:{host.port}", None)
    }
    assert lookups == ["pictures.test"] * 6, "a second lookup for a connection would go unchecked"
    assert "redirects more than 5 times" in fetch(urls[5])


def test_the_rule_is_asked_after_each_lookup_and_each_redirect(host, fetch, lookups, monkeypatch):
    url = redirect(host, "/first?secret", host.publish("/second?secret", PNG))
    by_default = {"networks": [], "from_public_addresses": True}
    assert "not public or in the server's --image-network" in fetch(url, **by_default)
    assert "not public" in fetch(url.replace("127.0.0.1", "pictures.test"), **by_default)
    assert "fetches no URLs" in fetch(url, networks=[])
    assert host.requests == []
    verdicts = iter([True, False])
    monkeypatch.setattr(fetcher, "may_connect", lambda *_: next(verdicts))
    assert "--image-network" in fetch(url)
    assert [path for path, _ in host.requests] == ["/first?secret"]


@pytest.mark.parametrize(
    ("reply", "settings", "cause"),
    [
        ({"status": 403}, {}, "status 403"),
        ({"body": PNG}, {"max_bytes": len(PNG) - 1}, "--max-image-size"),
        ({"headers": {"Content-Length": str(2**40)}, "stalls": True}, {}, "--max-image-size"),
        ({"body": PNG, "stalls": True}, {"timeout_seconds": 0.1}, "--image-timeout-s"),
        ({"body": PNG, "headers": {"Content-Length": "99999"}}, {}, "broke off"),
        ({"status": 302, "headers": {"Location": "gopher:secret"}}, {}, "malformed"),
    ],
)
def test_a_failed_fetch_names_its_cause_and_not_its_url(host, fetch, reply, settings, cause):
    assert cause in fetch(host.publish("/image?secret", **reply), **settings)


def inspected(folder, file, max_pixels=48 * 32):
    (folder / "image").write_bytes(file)
    return inspect_image(folder / "image", max_pixels)


@pytest.mark.parametrize("kind", FILES)
def test_an_image_has_its_upright_size_and_is_refused_if_it_is_cut(tmp_path, kind):
    image = inspected(tmp_path, FILES[kind])
    assert (image.width, image.height) == ImageOps.exif_transpose(Image.open(io.BytesIO(FILES[kind]))).size
    with pytest.raises(ImageError, match="damaged"):
        inspected(tmp_path, FILES[kind][: len(FILES[kind]) // 3])


def header_of_png(side):
    chunk = b"IHDR" + struct.pack(">II", side, side) + PNG[24:29]
    return PNG[:12] + chunk + struct.pack(">I", zlib.crc32(chunk)) + PNG[33:60]


@pytest.mark.parametrize(
    ("file", "cause"),
    [
        (b"", "is empty"),
        (b"<html>Sign in</html>", "is not a JPEG, PNG, WebP, AVIF, GIF, BMP or TIFF file"),
        (saved(noise(), "EPS"), "is not a JPEG"),
        # These would be damaged, if they were decoded.
        (header_of_png(40), "has 40 x 40 pixels, but may have 1536"),
        (header_of_png(100_000), "--max-image-pixels"),
    ],
    ids=["empty", "page", "PostScript", "large", "huge"],
)
def test_a_refusal_names_its_cause(tmp_path, file, cause):
    with pytest.raises(ImageError, match=cause):
        inspected(tmp_path, file)
