"""A real Prometheus that scrapes one server."""

import contextlib
import json
import subprocess

import psutil
import requests

from harness.programs import require_program
from harness.server import REQUEST_SECONDS, wait_until


@contextlib.contextmanager
def prometheus(server, folder):
    """Yields a function from a query to its series. A query that does not parse fails the test."""
    job = {
        "job_name": "graft",
        # Also a scrape's time limit.
        "scrape_interval": "1s",
        "static_configs": [{"targets": [server.url.removeprefix("http://")]}],
    }
    (folder / "config.yml").write_text(json.dumps({"scrape_configs": [job]}))
    command = [require_program("prometheus"), "--web.listen-address=127.0.0.1:0", "--log.level=error"]
    command += [f"--config.file={folder}/config.yml", f"--storage.tsdb.path={folder}/data"]
    process = subprocess.Popen(command)

    def address():
        assert process.poll() is None, "Prometheus did not start"
        for socket in psutil.Process(process.pid).net_connections():
            url = f"http://127.0.0.1:{socket.laddr.port}"
            if socket.status == psutil.CONN_LISTEN and requests.get(f"{url}/-/ready", timeout=60).ok:
                return url

    def ask(query):
        reply = requests.get(f"{url}/api/v1/query", {"query": query}, timeout=REQUEST_SECONDS).json()
        assert reply["status"] == "success", (query, reply)
        return reply["data"]["result"]

    try:
        url = wait_until(address, "Prometheus to start")
        yield ask
    finally:
        process.kill()
        process.wait()
