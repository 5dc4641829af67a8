"""Talking to an inference server over HTTP: JSON calls, and streams of events."""

from collections.abc import AsyncGenerator
from typing import Any

import aiohttp
import msgspec

from tailrace.core.errors import RunError, describe, shorten

KEY_VARIABLE = "TAILRACE_ENGINE_KEY"

_HINTS = {
    **dict.fromkeys(("unauthorized", "api-key", "api key"), f"put its key in {KEY_VARIABLE}"),
    "transfer not configured": 'give it --weight-transfer-config, or set weights.transport="file"',
}


class Unreachable(RunError):
    """The server did not answer, or broke off its answer."""


class Refused(RunError):
    """The server answered with an error."""


class ServerClient:
    """Makes JSON calls with a deadline, and reads streams of events, from one server."""

    def __init__(self, name: str, url: str, key: str | None, timeout_s: float) -> None:
        self._name, self._url, self._timeout_s = name, url.rstrip("/"), timeout_s
        # It ignores proxy variables. No connection is reused: servers close them unannounced.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            headers={"Authorization": f"Bearer {key}"} if key else None,
            timeout=aiohttp.ClientTimeout(total=None),
        )

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, None)

    async def post(self, path: str, **body: Any) -> Any:
        """Also raises Refused if the status is 200 but the answer's body reports a failure."""
        return await self._call("POST", path, body)

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Yields server-sent events. It has no deadline, since the coordinator detects stalls."""
        try:
            async with self._session.post(self._url + path, json=body) as response:
                if not response.ok:
                    raise self._refusal(path, response.status, _parse(await response.read()))
                rest = b""
                # Not by `readline`, whose limit on a line is too low for a cumulative event.
                async for data in response.content.iter_any():
                    *lines, rest = (rest + data).split(b"\n")
                    for line in lines:
                        if line.startswith(b"data: {"):
                            event = _parse(line[6:])
                            if not isinstance(event, dict) or "error" in event:
                                raise self._refusal(path, 400, event)
                            yield event
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self._name} broke off {path}: {describe(error)}") from error

    async def close(self) -> None:
        await self._session.close()

    async def _call(self, method: str, path: str, body: dict[str, Any] | None) -> Any:
        limit = aiohttp.ClientTimeout(total=self._timeout_s)
        try:
            async with self._session.request(
                method, self._url + path, json=body, timeout=limit, allow_redirects=False
            ) as response:
                answer = _parse(await response.read())
        except TimeoutError:
            raise Unreachable(
                f"{self._name} did not answer {path} in {self._timeout_s:g} s (weights.timeout_s)"
            ) from None
        except aiohttp.ClientError as error:
            raise Unreachable(f"{self._name} did not answer {path}: {describe(error)}") from error
        if response.status >= 300 or (isinstance(answer, dict) and answer.get("success") is False):
            raise self._refusal(path, response.status, answer)
        return answer

    def _refusal(self, path: str, status: int, answer: Any) -> Refused:
        for key in ("error", "message"):
            if isinstance(answer, dict):
                answer = answer.get(key, answer)
        hint = next(
            (f"; {text}" for sign, text in _HINTS.items() if sign in str(answer).lower()), ""
        )
        return Refused(f"{self._name} refused {path} ({status}): {shorten(str(answer), 300)}{hint}")


def _parse(data: bytes) -> Any:
    try:
        return msgspec.json.decode(data)
    except msgspec.DecodeError:
        return data.decode(errors="replace")
