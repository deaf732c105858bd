"""Files under a prefix of an S3 bucket, read with the server's own credentials."""

import contextlib
import itertools
import re
import threading
import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from graft_store.cache.adapter_files import (
    CHUNK_BYTES,
    CONFIG,
    MODULES,
    TEMPLATE_FOLDER,
    adapter_folders,
    select_adapter_files,
    subfolder_id,
)
from graft_store.errors import AdapterError, FilesChangedError, SourceDownError, UnavailableError
from graft_store.remote.retries import retry_after_seconds
from graft_store.remote.version import REQUEST_SECONDS, RemoteVersion

if TYPE_CHECKING:
    from types_boto3_s3 import S3Client

BUCKET = re.compile(r"[A-Za-z0-9][\w.-]{1,254}", re.ASCII)
# A request may name the top of a bucket of any size.
MAX_KEYS = 5000
CONNECTIONS = 64


@dataclass(frozen=True)
class S3Folder:
    # What the caller called it.
    adapter_id: str
    bucket: str
    # Empty, or ends in a slash.
    prefix: str


class S3Object(NamedTuple):
    etag: str
    size: int


class S3:
    def __init__(self, environment: Mapping[str, str], attempts_per_request: int = 1) -> None:
        self._attempts_per_request = attempts_per_request
        account = environment.get("R2_ACCOUNT_ID")
        self._endpoint = (
            f"https://{account}.r2.cloudflarestorage.com" if account else environment.get("S3_ENDPOINT_URL")
        )
        self._bucket = environment.get("PREDIBASE_MODEL_BUCKET", "").removeprefix("s3://").strip("/")
        self._folder = environment.get("PREDIBASE_MODEL_FOLDER", "").strip("/")
        self._made_client: S3Client | None = None
        self._lock = threading.Lock()

    def current_version(self, adapter_id: str, token: str | None) -> RemoteVersion:
        return self.version_in(self.locate(adapter_id, adapter_id))

    def ids_within(self, adapter_id: str, token: str | None) -> list[str]:
        folder = self.locate(adapter_id, adapter_id)
        if CONFIG in self._top(folder):
            return []
        names = (name for name, _ in self._objects(folder, "", delimiter=""))
        return [subfolder_id(adapter_id, each) for each in adapter_folders(names)]

    def locate(self, adapter_id: str, path: str) -> S3Folder:
        if self._bucket and not path.startswith("s3://"):
            path = "/".join(filter(None, (self._bucket, self._folder, path.strip("/"))))
        bucket, *parts = path.removeprefix("s3://").rstrip("/").split("/")
        # Some servers resolve "..", which would lead out of the operator's bucket and folder.
        if not BUCKET.fullmatch(bucket) or {".", ".."} & set(parts):
            raise AdapterError(f"Adapter {adapter_id!r} is not an S3 id such as 's3://bucket/prefix'.")
        return S3Folder(adapter_id, bucket, "".join(f"{part}/" for part in parts))

    def home(self) -> str | None:
        """Where ids without a scheme lie, if the operator has said."""
        return f"{self._bucket}/{self._folder}" if self._bucket else None

    def version_in(self, folder: S3Folder) -> RemoteVersion:
        objects = self._adapter_objects(folder)
        name = f"s3:{self._client().meta.endpoint_url}/{folder.bucket}/{folder.prefix}"
        return RemoteVersion(
            name=name,
            origin=name + "".join(f"\0{file}\0{each.etag}\0{each.size}" for file, each in objects.items()),
            sizes={file: each.size for file, each in objects.items()},
            read=lambda file: self._read(folder, file, objects[file]),
            is_public=True,  # S3 is read with the server's credentials, whoever asks.
            is_current=lambda: self._adapter_objects(folder) == objects,
        )

    def listing(self, folder: S3Folder) -> dict[str, S3Object]:
        found = self._top(folder) | dict(itertools.islice(self._objects(folder, "", delimiter=""), MAX_KEYS))
        if not found:
            raise _not_found(folder)
        return found

    def download(self, folder: S3Folder, name: str, listed: S3Object, target: Path) -> None:
        """For a large file: in parallel parts, with retries. The target appears only if it is as listed."""
        from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError

        key, partial = folder.prefix + name, target.with_name(f".{uuid.uuid4().hex}.partial")
        try:
            with _explained(folder):
                self._client().download_file(folder.bucket, key, str(partial))
                if self._client().head_object(Bucket=folder.bucket, Key=key)["ETag"].strip(
                    '"'
                ) != listed.etag.strip('"'):
                    raise FilesChangedError(folder.adapter_id)
            partial.replace(target)
        except (RetriesExceededError, S3DownloadFailedError):
            raise SourceDownError(folder.adapter_id, f"the download of {name} kept breaking off") from None
        finally:
            partial.unlink(missing_ok=True)

    def _adapter_objects(self, folder: S3Folder) -> dict[str, S3Object]:
        found = self._top(folder)
        inner = f"{TEMPLATE_FOLDER}/" if CONFIG in found and MODULES not in found else ""
        found.update(itertools.islice(self._objects(folder, inner, delimiter=""), MAX_KEYS))
        if not found:
            raise _not_found(folder)
        names = select_adapter_files(
            folder.adapter_id, found, lambda name: self._read(folder, name, found[name])
        )
        return {name: found[name] for name in names}

    def _top(self, folder: S3Folder) -> dict[str, S3Object]:
        return dict(itertools.islice(self._objects(folder, "", delimiter="/"), MAX_KEYS))

    def _objects(self, folder: S3Folder, inner: str, delimiter: str) -> Iterator[tuple[str, S3Object]]:
        with _explained(folder):
            pages = self._client().get_paginator("list_objects_v2")
            for page in pages.paginate(
                Bucket=folder.bucket, Prefix=folder.prefix + inner, Delimiter=delimiter
            ):
                for each in page.get("Contents", ()):
                    yield each["Key"].removeprefix(folder.prefix), S3Object(each["ETag"], each["Size"])

    def _read(self, folder: S3Folder, name: str, listed: S3Object) -> Iterator[bytes]:
        with _explained(folder):
            reply = self._client().get_object(
                Bucket=folder.bucket, Key=folder.prefix + name, IfMatch=listed.etag
            )
            with contextlib.closing(reply["Body"]) as body:
                if reply["ETag"].strip('"') != listed.etag.strip('"'):  # Not every server heeds If-Match.
                    raise FilesChangedError(folder.adapter_id)
                yield from body.iter_chunks(CHUNK_BYTES)

    def _client(self) -> "S3Client":
        with self._lock:
            if self._made_client is None:
                # Most servers never use S3, and this import would slow their start.
                import boto3
                from botocore.config import Config

                config = Config(
                    connect_timeout=REQUEST_SECONDS,
                    read_timeout=REQUEST_SECONDS,
                    retries={"mode": "standard", "total_max_attempts": self._attempts_per_request},
                    max_pool_connections=CONNECTIONS,
                )
                session = boto3.Session()
                if session.get_credentials() is None:  # A client made now would never look again.
                    from botocore.exceptions import NoCredentialsError

                    raise NoCredentialsError
                self._made_client = session.client("s3", endpoint_url=self._endpoint or None, config=config)
            return self._made_client


def _not_found(folder: S3Folder) -> AdapterError:
    return AdapterError(
        f"Adapter {folder.adapter_id!r} was not found in S3. Check its bucket and prefix, and that the "
        "server's AWS credentials may list and read them."
    )


@contextlib.contextmanager
def _explained(folder: S3Folder) -> Iterator[None]:
    """Never with the error's own text, which can quote a key's id."""
    from botocore import exceptions
    from urllib3.exceptions import HTTPError

    try:
        yield
    except exceptions.ClientError as error:
        metadata = error.response.get("ResponseMetadata", {})
        status = metadata.get("HTTPStatusCode")
        code = error.response.get("Error", {}).get("Code", "")
        if status == 412 or code == "NoSuchKey":
            raise FilesChangedError(folder.adapter_id) from None
        if status in (401, 403, 404) or code == "InvalidBucketName":
            raise _not_found(folder) from None
        cause = f"S3 answered with status {status} {code[:60]}"
        raise SourceDownError(
            folder.adapter_id, cause, retry_after_seconds(metadata.get("HTTPHeaders", {}))
        ) from None
    except exceptions.NoCredentialsError:
        cause = "the server has no AWS credentials (such as AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY)"
        raise UnavailableError(folder.adapter_id, cause) from None
    except (exceptions.BotoCoreError, HTTPError, ValueError) as error:
        cause = f"S3 could not be reached with the server's settings ({type(error).__name__})"
        raise SourceDownError(folder.adapter_id, cause) from None
