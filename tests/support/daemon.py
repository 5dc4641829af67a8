"""The real daemon, with a home and a port of its own."""

import json
import os
import subprocess
import sys
import urllib.error
import urllib.request
import uuid

from tailrace import Client
from tests.support.processes import kill_until_gone, marked, wait_until

_DIRECT = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def fetch(url, token=None, data=None, method=None):
    """The status and the body."""
    status, _, body = fetch_reply(url, token, data, method)
    return status, body.decode()


def fetch_reply(url, token=None, data=None, method=None):
    """The status, the headers and the body's bytes."""
    headers = {"content-type": "application/json"}
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    try:
        reply = _DIRECT.open(urllib.request.Request(url, data, headers, method=method), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, reply.headers, reply.read()


class Daemon:
    def __init__(self, folder, env=None):
        folder.mkdir(exist_ok=True)
        self.folder, self.home, self.marker = folder, folder / "home", uuid.uuid4().hex
        self.env = os.environ | {"TAILRACE_HOME": str(self.home)} | (env or {})
        self.process, self.port = None, 0

    def start(self, *options):
        """Again on the same port."""
        (self.home / "url").unlink(missing_ok=True)
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(
                [sys.executable, "-m", "tailrace", "serve", f"--port={self.port}", *options],
                env=self.env | {"TAILRACE_TEST_DAEMON": self.marker},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        self.wait_for(lambda: (self.home / "url").exists() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url, self.token = ((self.home / name).read_text() for name in ("url", "token"))
        self.port, self.client = int(self.url.rpartition(":")[2]), Client(self.url, self.token)
        return self

    def command(self, *arguments, status=0, cwd=None, env=None):
        """The output of `tailrace ...`; its errors if it is to fail."""
        done = subprocess.run(
            [sys.executable, "-m", "tailrace", *map(str, arguments)],
            env=self.env | (env or {}),
            cwd=cwd or self.folder,
            capture_output=True,
            text=True,
            timeout=150,
        )
        assert done.returncode == status, done.stderr
        output = done.stderr if status else done.stdout
        return json.loads(output) if "--json" in arguments and not status else output

    def submit(self, job, *overrides, **options):
        """The id of a `Job`'s recipe, which runs in the daemon's home."""
        recipe = job.folder / "submitted.toml"
        recipe.write_text(job.recipe.read_text().replace('run.dir = "run"\n', ""))
        return self.client.submit(recipe, overrides, **options).id

    def wait_for(self, condition):
        return wait_until(condition, lambda: self.log)

    def wait_for_step(self, id, step):
        def reached():
            job = self.client.status(id)
            assert not job.has_ended, job.summary
            return job.run and job.run.version >= step and job

        return wait_until(reached, lambda: self.client.status(id), every_s=0.2)

    def processes(self):
        """The daemon and all that it has started."""
        return marked("TAILRACE_TEST_DAEMON", self.marker)

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def close(self):
        if self.process:
            self.process.kill()
            self.process.wait()
        kill_until_gone(self.processes)
