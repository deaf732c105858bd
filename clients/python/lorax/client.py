"""The blocking and the asyncio client. docs/guides/client.md explains the keywords."""

import contextlib
from collections.abc import AsyncIterator, Iterator, Sequence
from typing import Any

import aiohttp
import requests
from typing_extensions import Unpack

from lorax import _pooling
from lorax._pooling import Call, Messages, Result, Values
from lorax._wire import OK, EventReader, generation_request, read_reply
from lorax.types import (
    Classification,
    ClassifyResponse,
    EmbedResponse,
    MergedAdapters,
    PoolingOptions,
    PoolingTask,
    Prediction,
    RerankResult,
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

    def _url(self, path: str) -> str:
        """Callers of lorax-client may have changed its three attributes."""
        own = {
            "/embed": self.embed_endpoint,
            "/classify": self.classify_endpoint,
            "/classify_batch": self.classify_batch_endpoint,
        }
        return own.get(path, self.base_url.rstrip("/") + path)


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
        body = generation_request(locals(), stream=False)
        return Response.model_validate(self._call(self.base_url, body)[0])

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
        body = generation_request(locals(), stream=True)
        with self._post(self.base_url, body) as reply:
            if reply.status_code != OK:
                read_reply(reply.status_code, reply.content)
            events = EventReader()
            for chunk in reply.iter_content(chunk_size=None):
                yield from events.feed(chunk)

    def embed(
        self, inputs: str, *, dimensions: int | None = None, **options: Unpack[PoolingOptions]
    ) -> EmbedResponse:
        return self._run(_pooling.embed(inputs, dimensions, options))

    def embed_batch(
        self, inputs: Sequence[str], *, dimensions: int | None = None, **options: Unpack[PoolingOptions]
    ) -> list[EmbedResponse]:
        return self._run(_pooling.embed_batch(inputs, dimensions, options))

    def classify(self, inputs: str, **options: Unpack[PoolingOptions]) -> ClassifyResponse:
        """Find the entities in a text. `classify_texts` labels whole texts."""
        return self._run(_pooling.entities(inputs, options))

    def classify_batch(
        self, inputs: Sequence[str], **options: Unpack[PoolingOptions]
    ) -> list[ClassifyResponse]:
        return self._run(_pooling.entities_batch(inputs, options))

    def classify_texts(
        self,
        inputs: str | Sequence[str] | Messages,
        *,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Classification]:
        """Label a text, each of several, or one chat."""
        return self._run(_pooling.classify_texts(inputs, use_activation, options))

    def predict(
        self,
        text: str,
        text_pair: str | None = None,
        *,
        raw_scores: bool = False,
        **options: Unpack[PoolingOptions],
    ) -> list[Prediction]:
        """Every label of a text or a pair with its score, highest first."""
        return self._run(_pooling.predict(text, text_pair, raw_scores, options))

    def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[float]:
        """Score each document against the one query, or against its own."""
        return self._run(_pooling.score(queries, documents, use_activation, options))

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[RerankResult]:
        """Order the documents by their relevance, best first."""
        return self._run(_pooling.rerank(query, documents, top_n, use_activation, options))

    def pool(
        self,
        inputs: str | Sequence[str] | Messages,
        *,
        task: PoolingTask | None = None,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Values]:
        """A head's output for each input: a vector, or a vector for each token."""
        return self._run(_pooling.pool(inputs, task, use_activation, options))

    def _run(self, call: Call[Result]) -> Result:
        return call.read(self._call(self._url(call.path), call.body))

    def _call(self, url: str, body: dict[str, Any]) -> Any:
        reply = self._post(url, body)
        return read_reply(reply.status_code, reply.content)

    def _post(self, url: str, body: dict[str, Any]) -> requests.Response:
        def send() -> requests.Response:
            return self.session.post(
                url,
                json=body,
                headers=self.headers,
                cookies=self.cookies,
                timeout=self.timeout,
                stream=bool(body.get("stream")),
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
        body = generation_request(locals(), stream=False)
        return Response.model_validate((await self._call(self.base_url, body))[0])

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
        body = generation_request(locals(), stream=True)
        async with self._post(self.base_url, body) as reply:
            if reply.status != OK:
                read_reply(reply.status, await reply.read())
            events = EventReader()
            async for chunk in reply.content.iter_any():
                for event in events.feed(chunk):
                    yield event

    async def embed(
        self, inputs: str, *, dimensions: int | None = None, **options: Unpack[PoolingOptions]
    ) -> EmbedResponse:
        return await self._run(_pooling.embed(inputs, dimensions, options))

    async def embed_batch(
        self, inputs: Sequence[str], *, dimensions: int | None = None, **options: Unpack[PoolingOptions]
    ) -> list[EmbedResponse]:
        return await self._run(_pooling.embed_batch(inputs, dimensions, options))

    async def classify(self, inputs: str, **options: Unpack[PoolingOptions]) -> ClassifyResponse:
        """Find the entities in a text. `classify_texts` labels whole texts."""
        return await self._run(_pooling.entities(inputs, options))

    async def classify_batch(
        self, inputs: Sequence[str], **options: Unpack[PoolingOptions]
    ) -> list[ClassifyResponse]:
        return await self._run(_pooling.entities_batch(inputs, options))

    async def classify_texts(
        self,
        inputs: str | Sequence[str] | Messages,
        *,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Classification]:
        """Label a text, each of several, or one chat."""
        return await self._run(_pooling.classify_texts(inputs, use_activation, options))

    async def predict(
        self,
        text: str,
        text_pair: str | None = None,
        *,
        raw_scores: bool = False,
        **options: Unpack[PoolingOptions],
    ) -> list[Prediction]:
        """Every label of a text or a pair with its score, highest first."""
        return await self._run(_pooling.predict(text, text_pair, raw_scores, options))

    async def score(
        self,
        queries: str | Sequence[str],
        documents: str | Sequence[str],
        *,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[float]:
        """Score each document against the one query, or against its own."""
        return await self._run(_pooling.score(queries, documents, use_activation, options))

    async def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        top_n: int | None = None,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[RerankResult]:
        """Order the documents by their relevance, best first."""
        return await self._run(_pooling.rerank(query, documents, top_n, use_activation, options))

    async def pool(
        self,
        inputs: str | Sequence[str] | Messages,
        *,
        task: PoolingTask | None = None,
        use_activation: bool = True,
        **options: Unpack[PoolingOptions],
    ) -> list[Values]:
        """A head's output for each input: a vector, or a vector for each token."""
        return await self._run(_pooling.pool(inputs, task, use_activation, options))

    async def _run(self, call: Call[Result]) -> Result:
        return call.read(await self._call(self._url(call.path), call.body))

    async def _call(self, url: str, body: dict[str, Any]) -> Any:
        async with self._post(url, body) as reply:
            return read_reply(reply.status, await reply.read())

    @contextlib.asynccontextmanager
    async def _post(self, url: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        # A session belongs to one event loop and must be closed; with one a call, the client needs neither.
        async with (
            aiohttp.ClientSession(
                headers=self.headers, cookies=self.cookies, timeout=self.timeout
            ) as session,
            session.post(url, json=body) as reply,
        ):
            yield reply
