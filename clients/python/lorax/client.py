"""The blocking and the asyncio client. docs/guides/client.md explains the keywords."""

import contextlib
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp
import requests

from lorax._wire import OK, EventReader, generation_request, read_reply
from lorax.types import (
    BatchRequest,
    ClassifyResponse,
    EmbedResponse,
    MergedAdapters,
    Request,
    Response,
    ResponseFormat,
    StreamResponse,
)


class _Endpoints:
    def __init__(self, base_url: str, headers: dict[str, str] | None, cookies: dict[str, str] | None) -> None:
        self.base_url = base_url
        self.embed_endpoint = f"{base_url.rstrip('/')}/embed"
        self.classify_endpoint = f"{base_url.rstrip('/')}/classify"
        self.classify_batch_endpoint = f"{base_url.rstrip('/')}/classify_batch"
        self.headers = headers
        self.cookies = cookies


class Client(_Endpoints):
    """`timeout` is in seconds. A failed connection is tried again, `max_session_retries` times."""

    def __init__(
        self,
        base_url: str,
        headers: dict[str, str] | None = None,
        cookies: dict[str, str] | None = None,
        timeout: float | None = 60,
        session: requests.Session | None = None,
        max_session_retries: int = 2,
    ) -> None:
        super().__init__(base_url, headers, cookies)
        self.timeout = timeout
        self.session = session or requests.Session()
        self.max_session_retries = max_session_retries

    def generate(
        self,
        prompt: str,
        adapter_id: str | None = None,
        adapter_source: str | None = None,
        merged_adapters: MergedAdapters | None = None,
        api_token: str | None = None,
        do_sample: bool = False,
        max_new_tokens: int | None = None,
        ignore_eos_token: bool = False,
        best_of: int | None = None,
        repetition_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: list[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        response_format: dict[str, Any] | ResponseFormat | None = None,
        decoder_input_details: bool = False,
        return_k_alternatives: int | None = None,
        details: bool = True,
    ) -> Response:
        """Continue the prompt, and return the whole answer."""
        request = generation_request(locals(), stream=False)
        return Response.model_validate(self._call(self.base_url, request)[0])

    def generate_stream(
        self,
        prompt: str,
        adapter_id: str | None = None,
        adapter_source: str | None = None,
        merged_adapters: MergedAdapters | None = None,
        api_token: str | None = None,
        do_sample: bool = False,
        max_new_tokens: int | None = None,
        ignore_eos_token: bool = False,
        repetition_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: list[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        response_format: dict[str, Any] | ResponseFormat | None = None,
        details: bool = True,
        return_k_alternatives: int | None = None,
    ) -> Iterator[StreamResponse]:
        """Continue the prompt token by token. Closing the iterator cancels the request."""
        request = generation_request(locals(), stream=True)
        with self._post(self.base_url, request) as reply:
            if reply.status_code != OK:
                read_reply(reply.status_code, reply.content)
            events = EventReader()
            for chunk in reply.iter_content(chunk_size=None):
                yield from events.feed(chunk)

    def embed(self, inputs: str) -> EmbedResponse:
        return EmbedResponse.model_validate(self._call(self.embed_endpoint, Request(inputs=inputs)))

    def classify(self, inputs: str) -> ClassifyResponse:
        return ClassifyResponse(entities=self._call(self.classify_endpoint, Request(inputs=inputs)))

    def classify_batch(self, inputs: list[str]) -> list[ClassifyResponse]:
        replies = self._call(self.classify_batch_endpoint, BatchRequest(inputs=inputs))
        return [ClassifyResponse(entities=entities) for entities in replies]

    def _call(self, url: str, request: Request | BatchRequest) -> Any:
        reply = self._post(url, request)
        return read_reply(reply.status_code, reply.content)

    def _post(self, url: str, request: Request | BatchRequest) -> requests.Response:
        def send() -> requests.Response:
            return self.session.post(
                url,
                json=request.model_dump(by_alias=True),
                headers=self.headers,
                cookies=self.cookies,
                timeout=self.timeout,
                stream=request.stream,
            )

        for _ in range(self.max_session_retries):
            with contextlib.suppress(requests.ConnectionError):
                return send()
        return send()


class AsyncClient(_Endpoints):
    """`timeout` is in minutes, as in lorax-client, and covers a whole request."""

    def __init__(
        self,
        base_url: str,
        headers: dict[str, str] | None = None,
        cookies: dict[str, str] | None = None,
        timeout: float = 60,
    ) -> None:
        super().__init__(base_url, headers, cookies)
        self.timeout = aiohttp.ClientTimeout(total=timeout * 60)

    async def generate(
        self,
        prompt: str,
        adapter_id: str | None = None,
        adapter_source: str | None = None,
        merged_adapters: MergedAdapters | None = None,
        api_token: str | None = None,
        do_sample: bool = False,
        max_new_tokens: int | None = None,
        ignore_eos_token: bool = False,
        best_of: int | None = None,
        repetition_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: list[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        response_format: dict[str, Any] | ResponseFormat | None = None,
        decoder_input_details: bool = False,
        return_k_alternatives: int | None = None,
        details: bool = True,
    ) -> Response:
        """Continue the prompt, and return the whole answer."""
        request = generation_request(locals(), stream=False)
        return Response.model_validate((await self._call(self.base_url, request))[0])

    async def generate_stream(
        self,
        prompt: str,
        adapter_id: str | None = None,
        adapter_source: str | None = None,
        merged_adapters: MergedAdapters | None = None,
        api_token: str | None = None,
        do_sample: bool = False,
        max_new_tokens: int | None = None,
        ignore_eos_token: bool = False,
        repetition_penalty: float | None = None,
        return_full_text: bool = False,
        seed: int | None = None,
        stop_sequences: list[str] | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        truncate: int | None = None,
        typical_p: float | None = None,
        watermark: bool = False,
        response_format: dict[str, Any] | ResponseFormat | None = None,
        details: bool = True,
        return_k_alternatives: int | None = None,
    ) -> AsyncIterator[StreamResponse]:
        """Continue the prompt token by token. Closing the iterator cancels the request."""
        request = generation_request(locals(), stream=True)
        async with self._post(self.base_url, request) as reply:
            if reply.status != OK:
                read_reply(reply.status, await reply.read())
            events = EventReader()
            async for chunk in reply.content.iter_any():
                for event in events.feed(chunk):
                    yield event

    async def embed(self, inputs: str) -> EmbedResponse:
        return EmbedResponse.model_validate(await self._call(self.embed_endpoint, Request(inputs=inputs)))

    async def classify(self, inputs: str) -> ClassifyResponse:
        return ClassifyResponse(entities=await self._call(self.classify_endpoint, Request(inputs=inputs)))

    async def classify_batch(self, inputs: list[str]) -> list[ClassifyResponse]:
        replies = await self._call(self.classify_batch_endpoint, BatchRequest(inputs=inputs))
        return [ClassifyResponse(entities=entities) for entities in replies]

    async def _call(self, url: str, request: Request | BatchRequest) -> Any:
        async with self._post(url, request) as reply:
            return read_reply(reply.status, await reply.read())

    @contextlib.asynccontextmanager
    async def _post(self, url: str, request: Request | BatchRequest) -> AsyncIterator[aiohttp.ClientResponse]:
        # A session belongs to one event loop and must be closed; with one a call, the client needs neither.
        async with (
            aiohttp.ClientSession(
                headers=self.headers, cookies=self.cookies, timeout=self.timeout
            ) as session,
            session.post(url, json=request.model_dump(by_alias=True)) as reply,
        ):
            yield reply
