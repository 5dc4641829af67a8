"""What the daemon's HTTP server lets in, and what it answers to bad requests."""

import fcntl
import http.client
import json
import pickle
import stat
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from tests.support.daemon import Daemon, fetch
from tests.support.processes import addresses


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with closing(Daemon(tmp_path_factory.mktemp("daemon"))) as daemon:
        yield daemon.start("--max-upload-mib=1")


def test_every_route_but_health_and_metrics_needs_the_token(daemon):
    paths = json.loads(fetch(f"{daemon.url}/openapi.json", daemon.token)[1])["paths"]
    values = {"id": 1, "step": 1, "path": "a", "name": "a"}
    routes = {(m.upper(), p.format(**values)) for p in paths for m in paths[p]}
    routes |= {("GET", "/"), ("GET", "/openapi.json"), ("GET", "/healthz/../jobs")}
    assert ("POST", "/jobs/1/cancel") in routes
    for token in (None, "wrong", daemon.token[:-1]):
        let_in = {p for m, p in routes if fetch(daemon.url + p, token, method=m)[0] != 401}
        assert let_in == {"/healthz", "/metrics"}
    assert "refuses the token" in daemon.command("jobs", status=2, env={"TAILRACE_TOKEN": "no"})


def test_it_is_on_loopback_with_a_token_of_its_own_that_only_its_owner_reads(daemon, new_daemon):
    assert addresses(daemon.processes()) == {"127.0.0.1"}
    assert stat.S_IMODE((daemon.home / "token").stat().st_mode) == 0o600
    assert daemon.token not in daemon.log
    assert "another daemon is using" in daemon.command("serve", "--port=0", status=2)
    other = new_daemon().start()
    assert other.token != daemon.token
    other.close()
    (other.home / "token").chmod(0o644)
    assert "other users can read" in other.command("serve", "--port=0", status=2)
    (other.home / "token").chmod(0o600)
    (other.home / "token").write_text("")
    assert "holds no token" in other.command("serve", "--port=0", status=2)
    assert "no daemon answers" in other.command("jobs", status=1, env={"TAILRACE_TOKEN": "a"})


def test_a_home_that_a_released_daemon_holds_by_flock_is_refused(new_daemon):
    other = new_daemon()
    other.home.mkdir()
    with (other.home / "lock").open("a+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another daemon is using" in other.command("serve", "--port=0", status=2)


@pytest.mark.parametrize("path", ["/jobs", "/uploads"])
def test_a_pickle_is_not_loaded(daemon, tmp_path, path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    assert fetch(daemon.url + path, daemon.token, pickle.dumps(Toucher()))[0] == 400
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize("path", ["/jobs", "/uploads"])
@pytest.mark.parametrize("announced", [True, False])
def test_a_request_past_the_limit_is_refused_before_it_has_arrived(daemon, path, announced):
    with closing(http.client.HTTPConnection("127.0.0.1", daemon.port, timeout=30)) as connection:
        connection.putrequest("POST", path)
        connection.putheader("authorization", f"Bearer {daemon.token}")
        size = (2 << 20 if path == "/jobs" else 1 << 20) + 1
        header = ("content-length", 1 << 40) if announced else ("transfer-encoding", "chunked")
        connection.putheader(*header)
        connection.endheaders(b"" if announced else b"%x\r\n%s\r\n" % (size, b" " * size))
        assert connection.getresponse().status == 413


@pytest.mark.cluster
@pytest.mark.timeout(800)
def test_schemathesis_finds_no_server_error(job, new_daemon):
    daemon = new_daemon().start()
    id = daemon.submit(job, "train.steps=2")
    assert daemon.client.wait(id, 300).state == "done"
    for path in ("../order.json", "%2e%2e/order.json", ".token", "join.key"):
        assert fetch(f"{daemon.url}/jobs/{id}/files/{path}", daemon.token)[0] in (400, 404)
    checks = "not_a_server_error,status_code_conformance,response_schema_conformance"
    on_a_real_job = f"id = {id}", ["--include-path-regex=[{]id", "--exclude-method=DELETE"]
    for parameters, options in (on_a_real_job, ("", ["--phases=coverage,fuzzing"])):
        (daemon.folder / "schemathesis.toml").write_text(
            f'[headers]\nAuthorization = "Bearer {daemon.token}"\n[parameters]\n{parameters}'
        )
        run = Path(sys.executable).with_name("schemathesis"), "run", f"{daemon.url}/openapi.json"
        done = subprocess.run(
            [*run, f"--checks={checks}", "--seed=1", "--max-examples=8", *options],
            cwd=daemon.folder,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout + done.stderr
    assert "Traceback" not in daemon.log
