"""A Hugging Face Hub on 127.0.0.1, with the routes that huggingface_hub uses to list and download."""

import contextlib
import hashlib
import json
import re
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

INFO_ROUTE = re.compile(r"/api/models/(?P<id>[^/]+/[^/]+)(/revision/(?P<revision>.+))?")
FILE_ROUTE = re.compile(r"/(?P<id>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<file>.+)")


@dataclass
class Repository:
    files: dict
    # With a token it is private; if it is also gated, anyone may list it.
    token: str | None = None
    gated: bool = False
    # Clear it to hold downloads of weights; `download_began` says that one is being held.
    may_download: threading.Event = field(default_factory=threading.Event)
    download_began: threading.Event = field(default_factory=threading.Event)
    downloads: list = field(default_factory=list)
    listings: int = 0
    # So many of the next downloads break off halfway.
    cut_downloads: int = 0
    # So many of the next downloads get the Hub's `failure`.
    failed_downloads: int = 0

    @property
    def commit(self):
        return hashlib.sha1(repr(sorted(self.files.items())).encode()).hexdigest()


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repositories = {}
        # By (id, revision), for revisions other than main.
        self.revisions = {}
        self.is_down = False
        # So many of the next requests get `failure`, which is a status and its headers.
        self.failures = 0
        self.failure = (503, {})
        # When each request came.
        self.arrivals = []
        # Clear it to leave requests unanswered.
        self.may_answer = threading.Event()
        self.may_answer.set()

    def environment(self, home):
        """For a process that must use this Hub, with a cache and credentials of its own."""
        no_tokens = dict.fromkeys(["HF_TOKEN", "HF_API_TOKEN", "HUGGING_FACE_HUB_TOKEN"], "")
        return {
            "HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}",
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            **no_tokens,
        }

    def publish(self, repository_id, files, revision=None, **access):
        """`files` is a folder, or a dict from names to bytes."""
        if isinstance(files, Path):
            files = {
                str(file.relative_to(files)): file.read_bytes() for file in files.rglob("*") if file.is_file()
            }
        repository = Repository(files, **access)
        if revision:
            self.revisions[repository_id, revision] = self.revisions[repository_id, repository.commit] = (
                repository
            )
        else:
            self.repositories[repository_id] = repository
        repository.may_download.set()
        return repository

    def handle_error(self, request, client_address):
        """Tests kill clients in the middle of a download."""


@contextlib.contextmanager
def mock_hub():
    with MockHub() as hub:
        threading.Thread(target=hub.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield hub
        finally:
            for repository in hub.repositories.values():
                repository.may_download.set()
            hub.may_answer.set()
            hub.shutdown()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.arrivals.append(time.monotonic())
        self.server.may_answer.wait()
        path = unquote(urlsplit(self.path).path)
        route = INFO_ROUTE.fullmatch(path) or FILE_ROUTE.fullmatch(path)
        repository = route and self.server.repositories.get(route["id"])
        token = self.headers.get("Authorization", "").removeprefix("Bearer ") or None
        at_revision = route and self.server.revisions.get((route["id"], route["revision"]))
        if self.server.is_down or self.server.failures:
            self.server.failures = max(self.server.failures - 1, 0)
            self._send(*self.server.failure)
        elif token and token not in {known.token for known in self.server.repositories.values()}:
            self._send(401, {"X-Error-Message": "Invalid credentials in Authorization header"})
        elif not repository or (repository.token not in (None, token) and not repository.gated):
            self._send(404 if token else 401, {"X-Error-Code": "RepoNotFound"})
        elif not at_revision and route["revision"] not in (None, "main", repository.commit):
            self._send(404, {"X-Error-Code": "RevisionNotFound"})
        elif route.re is INFO_ROUTE:
            self._send_listing(route["id"], at_revision or repository)
        elif repository.token not in (None, token):
            self._send(403, {"X-Error-Code": "GatedRepo"})
        else:
            self._send_file(at_revision or repository, route["file"])

    do_HEAD = do_GET

    def _send_listing(self, repository_id, repository):
        repository.listings += 1
        info = {
            "id": repository_id,
            "sha": repository.commit,
            "private": bool(repository.token) and not repository.gated,
            "gated": repository.gated and "manual",
            "pipeline_tag": "text-generation",
            "siblings": [{"rfilename": name, "size": len(body)} for name, body in repository.files.items()],
        }
        self._send(200, body=json.dumps(info).encode())

    def _send_file(self, repository, name):
        if name not in repository.files:
            self._send(404, {"X-Error-Code": "EntryNotFound"})
            return
        if self.command == "GET" and repository.failed_downloads:
            repository.failed_downloads -= 1
            self._send(*self.server.failure)
            return
        if self.command == "GET":
            repository.downloads.append(name)
            if name.endswith(".safetensors"):
                repository.download_began.set()
                repository.may_download.wait()
        body = repository.files[name]
        if self.command == "GET" and repository.cut_downloads:
            repository.cut_downloads -= 1
            body = body[: len(body) // 2]
        self._send(
            200, {"X-Repo-Commit": repository.commit, "ETag": f'"{hashlib.sha1(body).hexdigest()}"'}, body
        )

    def _send(self, status, headers=None, body=b""):
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
