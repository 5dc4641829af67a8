"""The client, against a server that is not a healthy daemon."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from tailrace import Client, InputError, RunError
from tailrace.daemon.client import _proxy_for


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.paths.append(self.path)
        self.wfile.write(b"HTTP/1.1 " + self.server.answer)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setenv("TAILRACE_HOME", str(tmp_path))
    monkeypatch.delenv("TAILRACE_TOKEN", raising=False)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.paths, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("answer", "error", "message"),
    [
        (b"302 Found\r\nLocation: /elsewhere\r\n\r\n", RunError, "it answers 302 Found"),
        (b"401 Unauthorized\r\n\r\n", InputError, "refuses the token"),
        (b'409 Conflict\r\n\r\n{"detail": "not now"}', InputError, "^not now$"),
        (b"200 OK\r\n\r\n<html>", RunError, "not a Tailrace daemon"),
        (b"200 OK\r\nContent-Length: 9\r\n\r\n[]", RunError, "was cut short"),
    ],
)
@pytest.mark.parametrize("token", ["secret", None])
def test_a_bad_answer_is_one_error_after_one_request(server, token, answer, error, message):
    server.answer = answer
    with pytest.raises(error, match=message):
        Client(server.url, token).jobs()
    assert server.paths == ["/jobs?limit=50"]


def test_a_job_is_named_by_its_id(server):
    with pytest.raises(InputError, match="named by its id"):
        Client(server.url).status("Job(id=1, name='a')")


def test_a_proxy_is_used_except_for_loopback_and_no_proxy(monkeypatch):
    monkeypatch.setenv("http_proxy", "proxy.invalid:3128")
    monkeypatch.setenv("no_proxy", "[::1],near.invalid")
    assert _proxy_for("http://far.invalid:7800") == "http://proxy.invalid:3128"
    for host in ("127.0.0.1", "localhost", "[::1]", "near.invalid"):
        assert _proxy_for(f"http://{host}:7800") is None
    monkeypatch.setenv("http_proxy", "socks5://proxy.invalid")
    with pytest.raises(RunError, match="not an HTTP proxy"):
        _proxy_for("http://far.invalid:7800")
