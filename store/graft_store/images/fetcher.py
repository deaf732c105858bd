"""Fetches a caller's URL into a file. No message quotes the URL, which may hold a token."""

import asyncio
import contextlib
import socket
from concurrent.futures import ThreadPoolExecutor
from http.cookiejar import DefaultCookiePolicy
from ipaddress import ip_address
from pathlib import Path

import httpx2

from graft_store.errors import ImageError
from graft_store.images.addresses import Address, may_connect
from graft_store.settings import ImageSettings

MAX_REDIRECTS = 5
# Then the host's next address is tried.
CONNECT_SECONDS = 4
LOOKUP_THREADS = 32
# Bytes are counted as they arrive, so none may be compressed. Some hosts refuse libraries' own agents.
HEADERS = {"Accept-Encoding": "identity", "User-Agent": "Graft (an inference server, fetching an image)"}


class ImageFetcher:
    def __init__(self, settings: ImageSettings) -> None:
        self._settings = settings
        # Of its own, since a lookup cannot be stopped, and adapters need the event loop's threads.
        self._lookups = ThreadPoolExecutor(LOOKUP_THREADS)
        self._client = httpx2.AsyncClient(
            headers=HEADERS,
            timeout=httpx2.Timeout(None, connect=CONNECT_SECONDS),
            # Connections are made by address, so one that was kept could serve another host's name.
            limits=httpx2.Limits(max_keepalive_connections=0),
            # A proxy would look the name up again, unchecked.
            trust_env=False,
            verify=httpx2.create_ssl_context(),
        )
        self._client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # Callers share it.

    async def fetch(self, url: str, file: Path) -> None:
        seconds = self._settings.timeout_seconds
        try:
            async with asyncio.timeout(seconds):
                await self._follow(httpx2.URL(url), file)
        except TimeoutError:
            raise _unfetched(f"it took over {seconds:g} s (--image-timeout-s)") from None
        except (httpx2.InvalidURL, UnicodeError):
            raise _unfetched("its URL, or one that it redirects to, is malformed") from None
        except httpx2.HTTPError as error:
            raise _unfetched(_cause(error)) from None

    async def _follow(self, url: httpx2.URL, file: Path) -> None:
        for _ in range(MAX_REDIRECTS + 1):
            async with contextlib.aclosing(await self._get(url)) as response:
                if not response.has_redirect_location:
                    return await self._save(response, file)
                url = url.join(response.headers["Location"])
        raise _unfetched(f"its URL redirects more than {MAX_REDIRECTS} times")

    async def _get(self, url: httpx2.URL) -> httpx2.Response:
        if url.scheme not in ("http", "https") or not url.host or not 0 <= (url.port or 0) < 2**16:
            raise httpx2.InvalidURL("not a web address")
        *others, last = await self._allowed_addresses(url.raw_host.decode())
        for address in others:
            with contextlib.suppress(httpx2.ConnectError, httpx2.ConnectTimeout):
                return await self._get_from(address, url)
        return await self._get_from(last, url)

    async def _get_from(self, address: Address, url: httpx2.URL) -> httpx2.Response:
        """From the very address that was checked, since a second lookup might give another."""
        request = self._client.build_request(
            "GET",
            url.copy_with(host=str(address)),
            headers={"Host": url.netloc.decode()},
            extensions={"sni_hostname": url.raw_host.decode()},
        )
        return await self._client.send(request, stream=True)

    async def _allowed_addresses(self, host: str) -> list[Address]:
        settings = self._settings
        if not settings.from_public_addresses and not settings.networks:
            raise _unfetched("this server fetches no URLs (--image-urls)")
        try:
            found = await asyncio.get_running_loop().run_in_executor(
                self._lookups, lambda: socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            )
        except socket.gaierror:
            raise _unfetched("the name of its host is unknown") from None
        addresses = [ip_address(place[0]) for *_, place in found]
        if allowed := [address for address in addresses if may_connect(address, settings)]:
            return allowed
        places = "public or in" if settings.from_public_addresses else "in"
        raise _unfetched(f"its URL leads to an address that is not {places} the server's --image-network")

    async def _save(self, response: httpx2.Response, file: Path) -> None:
        if response.status_code != httpx2.codes.OK:
            raise _unfetched(f"its host answered with status {response.status_code}")
        most = self._settings.max_bytes
        too_large = ImageError(f"has over {most} bytes (--max-image-size). Send a smaller file")
        if int(response.headers.get("Content-Length", 0)) > most:
            raise too_large
        # Never created here: if the router has removed it, nobody would remove it again.
        with file.open("r+b") as output:
            output.truncate()
            async for chunk in response.aiter_raw():
                if output.tell() + len(chunk) > most:
                    raise too_large
                output.write(chunk)


def _cause(error: httpx2.HTTPError) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "its host's certificate is not trusted"
    if isinstance(error, httpx2.ConnectError | httpx2.ConnectTimeout):
        return "no connection to its host could be made"
    return "its host's answer broke off or was not valid"


def _unfetched(cause: str) -> ImageError:
    return ImageError(f"cannot be fetched: {cause}. Check the URL, or send the image itself in base64")
