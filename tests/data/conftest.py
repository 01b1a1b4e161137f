import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ray_fair.data import published


class _SilentRequestHandler(SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass


@pytest.fixture(scope="session")
def file_server(tmp_path_factory):
    """A directory, and the loopback URL that serves it."""
    directory = tmp_path_factory.mktemp("served")
    handler = partial(_SilentRequestHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield directory, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(autouse=True)
def _loopback_downloads(file_server, monkeypatch, tmp_path):
    monkeypatch.setattr(published, "HOST", file_server[1])
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("RAY_FAIR_HOME", str(tmp_path / "home"))
