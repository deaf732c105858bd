"""moto's S3 server on 127.0.0.1, with a hook for faults, and a Predibase gateway in front of it."""

import contextlib
import json
import os
import threading

import boto3
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

KEYS = {"aws_access_key_id": "test", "aws_secret_access_key": "test", "region_name": "us-east-1"}


class _QuietHandler(WSGIRequestHandler):
    def log(self, *_):
        pass


@contextlib.contextmanager
def serving(app):
    server = make_server("127.0.0.1", 0, app, threaded=True, request_handler=_QuietHandler)
    threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


class S3Server:
    def __init__(self):
        self.url = self.client = None
        # Called with each request before moto is. If it returns a status, that is the answer.
        self.intercept = lambda request: None
        self._moto = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, start_response):
        status = self.intercept(Request(environ, shallow=True))
        return (Response(status=status) if status else self._moto)(environ, start_response)

    def environment(self):
        """For a process that must use this server, and none of the machine's own settings."""
        unset = ["R2_ACCOUNT_ID", "PREDIBASE_MODEL_BUCKET", "PREDIBASE_MODEL_FOLDER", "PREDIBASE_API_TOKEN"]
        return dict.fromkeys(unset, "") | {
            "S3_ENDPOINT_URL": self.url,
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        }

    def upload(self, path, files):
        """`path` is a bucket and a prefix. `files` is a folder, or a dict from names to bytes."""
        if not isinstance(files, dict):
            files = {file.name: file.read_bytes() for file in files.iterdir()}
        bucket, _, prefix = path.partition("/")
        self.client.create_bucket(Bucket=bucket)
        for name, body in files.items():
            self.client.put_object(Bucket=bucket, Key=f"{prefix}/{name}".lstrip("/"), Body=body)


@contextlib.contextmanager
def s3_server():
    server = S3Server()
    with serving(server) as server.url:
        server.client = boto3.Session(**KEYS).client("s3", endpoint_url=server.url)
        yield server


class Gateway:
    def __init__(self):
        self.url = None
        # By (token, path with query): a JSON reply, or a status.
        self.replies = {}

    def __call__(self, environ, start_response):
        request = Request(environ)
        token = request.headers.get("Authorization", "").removeprefix("Bearer ")
        reply = self.replies.get((token, request.full_path.removesuffix("?")), 404)
        response = Response(status=reply) if isinstance(reply, int) else Response(json.dumps(reply))
        return response(environ, start_response)


@contextlib.contextmanager
def mock_gateway():
    gateway = Gateway()
    with serving(gateway) as gateway.url:
        yield gateway
