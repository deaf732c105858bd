"""Adapters of Predibase: `repo/version` or `repo`. Its gateway checks the caller, and names a place in S3."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from http.cookiejar import DefaultCookiePolicy
from typing import Any
from urllib.parse import quote

import httpx2

from graft_store.errors import AdapterError, SourceDownError
from graft_store.remote.retries import retry_after_seconds
from graft_store.remote.version import REQUEST_SECONDS, VALID_TOKEN, RemoteVersion
from graft_store.sources.s3 import S3

DEFAULT_GATEWAY = "https://api.app.predibase.com"
UNFINISHED = ("pending", "queued", "stopping")


class Predibase:
    def __init__(self, s3: S3, environment: Mapping[str, str]) -> None:
        self._s3 = s3
        self._gateway = (environment.get("PREDIBASE_GATEWAY_ENDPOINT") or DEFAULT_GATEWAY).rstrip("/")
        self._shared_token = environment.get("PREDIBASE_API_TOKEN")

    def current_version(self, adapter_id: str, token: str | None) -> RemoteVersion:
        path = self._s3_path(adapter_id, token or self._shared_token)
        version = self._s3.version_in(self._s3.locate(adapter_id, path))
        # With the place, since each account has its own repositories, and two may use one name.
        return replace(version, name=f"pbase:{self._gateway}/{adapter_id}\0{version.name}", is_public=False)

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        """An id names one adapter."""
        return []

    def _s3_path(self, adapter_id: str, token: str | None) -> str:
        parts = adapter_id.split("/")
        if len(parts) > 2 or {"", ".", ".."} & set(parts):
            raise AdapterError(f"Adapter {adapter_id!r} is not a Predibase id such as 'repo/1' or 'repo'.")
        repository, *version = (quote(part, safe="") for part in parts)
        if version:
            reply = self._get(adapter_id, f"/v2/repos/{repository}/version/{version[0]}", token) or {}
            if (status := str(reply.get("status")).lower()) in UNFINISHED:
                raise AdapterError(f"Adapter {adapter_id!r} is {status}: use it once its training has ended.")
            if reply.get("adapterPath"):
                return str(reply["adapterPath"])
        query = f"?version={version[0]}" if version else ""
        model = self._get(adapter_id, f"/v1/models/version/name/{repository}{query}", token)
        if not model or not model.get("uuid") or not model.get("bestRunID"):
            raise AdapterError(
                f"Adapter {adapter_id!r} was not found on Predibase. Check its name and version, and send "
                "an api_token that may read it."
            )
        return f"{model['uuid']}/{model['bestRunID']}/artifacts/model/model_weights/"

    def _get(self, adapter_id: str, route: str, token: str | None) -> dict[str, Any] | None:
        """None if the gateway has no such thing for this token."""
        if not token or not VALID_TOKEN.fullmatch(token):
            return None
        try:
            response = self._client.get(self._gateway + route, headers={"Authorization": f"Bearer {token}"})
            if response.is_client_error and response.status_code not in (408, 429):
                return None
            if response.is_success and isinstance(reply := response.json(), dict):
                return reply
            cause = f"answered with status {response.status_code} and no adapter"
            seconds = retry_after_seconds(response.headers)
        except (httpx2.HTTPError, httpx2.InvalidURL, ValueError) as error:
            cause, seconds = f"gave no usable answer ({type(error).__name__})", None
        raise SourceDownError(adapter_id, f"Predibase's gateway {cause}", seconds)

    @cached_property
    def _client(self) -> httpx2.Client:
        client = httpx2.Client(timeout=REQUEST_SECONDS)
        client.cookies.jar.set_policy(DefaultCookiePolicy(allowed_domains=[]))  # Callers share the client.
        return client
