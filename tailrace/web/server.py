"""An HTTP server in a thread."""

import select
import socket
import threading
from collections.abc import Callable
from typing import Any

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
