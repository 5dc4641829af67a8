"""An HTTP server in a thread, and its use by `tailrace train` for the dashboard and `/metrics`."""

import select
import socket
import sys
import threading
import time
from collections.abc import Callable
from importlib.metadata import version
from typing import Any, Self

from tailrace.core.errors import InputError
from tailrace.core.plan import LOOPBACK
from tailrace.core.rundir import RunDir, write_private
from tailrace.monitoring.exporters import exposition
from tailrace.monitoring.monitor import PolicyMonitor
from tailrace.monitoring.progress import Overview
from tailrace.web.records import Info, Job, NotFoundError, job_of, link, token_for

_STOP_S = 5


class Server:
    """Runs uvicorn in a thread. It listens at once, and loads the app on the first connection."""

    def __init__(self, host: str, port: int) -> None:
        """Binds the port, or for 0 any free one. Raises OSError."""
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        self._socket = socket.create_server(address, family=family)
        self.host, port, *_ = self._socket.getsockname()
        name = socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host
        self.url = f"http://[{name}]:{port}" if ":" in name else f"http://{name}:{port}"
        self._closing = False
        self._uvicorn: Any = None
        self._thread: threading.Thread | None = None

    def serve(self, make_app: Callable[[], Any]) -> None:
        self._thread = threading.Thread(target=self._run, args=(make_app,), daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing = True
        if self._uvicorn:
            self._uvicorn.should_exit = True
        else:
            self._socket.shutdown(socket.SHUT_RDWR)  # It wakes the thread.
        if self._thread:
            self._thread.join(2 * _STOP_S)
        self._socket.close()

    def _run(self, make_app: Callable[[], Any]) -> None:
        waiting = select.poll()
        waiting.register(self._socket, select.POLLIN)
        waiting.poll()
        if self._closing:
            return
        import uvicorn

        config = uvicorn.Config(
            make_app(),
            log_config=None,
            access_log=False,
            lifespan="off",
            loop="asyncio",
            ws="none",
            proxy_headers=False,
            server_header=False,
            timeout_graceful_shutdown=_STOP_S,
        )
        self._uvicorn = uvicorn.Server(config)
        if not self._closing:
            self._uvicorn.run([self._socket])


class RunServer:
    """Serves the run of one `tailrace train` on loopback, as job 1."""

    def __init__(self, port: int, run_dir: RunDir) -> None:
        self._run_dir, self._token = run_dir, token_for(run_dir.token)
        self._monitor: PolicyMonitor | None = None
        self._started_at = time.time()
        try:
            self._server = Server(LOOPBACK, port)
        except OSError as error:
            raise InputError(
                f"metrics.port={port}: {error.strerror}; choose another, or 0 for any free one"
            ) from None
        self.metrics_url = f"{self._server.url}/metrics"

    def __enter__(self) -> Self:
        self._server.serve(self._app)
        return self

    def __exit__(self, *_: object) -> None:
        self._server.close()

    def lines(self) -> list[str]:
        """Returns the addresses to print. The token is shown on a terminal, never in a log."""
        url, path = self._server.url, self._run_dir.token
        dashboard = link(url, self._token) if sys.stdout.isatty() else f"{url} (token: {path})"
        return [f"metrics  {self.metrics_url}", f"watch    {dashboard}"]

    def show(self, monitor: PolicyMonitor) -> None:
        write_private(self._run_dir.token, self._token.encode())
        self._monitor = monitor

    def info(self) -> Info:
        return Info(version("tailrace"), daemon=False)

    def jobs(self, limit: int) -> list[Job]:
        return [self.job(1)]

    def job(self, id: int) -> Job:
        if id != 1:
            raise NotFoundError("this server has only job 1")
        return job_of(self._run_dir, self._overview())

    def metrics(self) -> bytes:
        return exposition([({}, self._overview())], {})

    def _overview(self) -> Overview:
        if self._monitor:
            return self._monitor.overview
        summary, now = "Checking the model and the data.", time.time()
        return Overview(
            phase="starting", summary=summary, started_at=self._started_at, updated_at=now
        )

    def _app(self) -> Any:
        from tailrace.web.app import make_app

        return make_app(self, self._token, open_metrics=True)
