"""The Python client of the daemon."""

import ipaddress
import os
import re
import ssl
import tempfile
import time
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TypeVar
from urllib.parse import quote, urlencode, urlsplit
from urllib.request import getproxies, proxy_bypass

import httpx
import msgspec

from tailrace.core.errors import InputError, RunError, shorten
from tailrace.core.objects.given import Objects
from tailrace.core.plan import LOOPBACK
from tailrace.core.recipe.loading import Overrides, RecipeSource, load_recipe, recipe_name
from tailrace.core.rundir import unpublished
from tailrace.daemon.archive import JobArchive
from tailrace.daemon.home import DEFAULT_PORT, Home, within
from tailrace.monitoring.settings import Setting
from tailrace.web import records

Answer = TypeVar("Answer")
Body = msgspec.Struct | IO[bytes] | None
POLL_S = 0.5
TIMEOUT_S, SUBMIT_TIMEOUT_S = 60, 900
OUTAGE_S = 60.0
"""How long `wait` and `logs` retry while the daemon does not answer, as during its restart."""
_RUN_PATH = re.compile(r"(policies/[^/]+/|)(?:exports/version-(\d+)|([^/]+))")
"""Splits a path in a run directory into a policy's folder, an export's version, another name."""
_BULKY = ("checkpoints", "exports", "weights")


class UnreachableError(RunError):
    """The daemon does not answer."""


class Client:
    """Submits jobs to a daemon, follows them and downloads their results.

    Its methods raise InputError if the daemon refuses a request, and RunError if it is unreachable.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        """The defaults are TAILRACE_URL and TAILRACE_TOKEN, or else the files in TAILRACE_HOME."""
        home = Home()
        usual = home.url.read_text() if home.url.exists() else f"http://{LOOPBACK}:{DEFAULT_PORT}"
        self.url = (url or os.environ.get("TAILRACE_URL") or usual).strip().rstrip("/")
        self.token = (
            token or os.environ.get("TAILRACE_TOKEN") or records.stored_token(home.token) or ""
        ).strip()
        self._token_hint = "set TAILRACE_TOKEN to the contents of its `token` file" + (
            "" if os.environ.get("TAILRACE_TOKEN") else f", or copy that to {home.token}"
        )
        if not (self.token.isascii() and self.token.isprintable()):
            raise InputError(f"the token is not printable ASCII; {self._token_hint}")
        # httpx's default would be certifi's certificates, not those that this system trusts.
        self._proxy, self._tls = _proxy_for(self.url), ssl.create_default_context()

    def submit(
        self,
        recipe: RecipeSource,
        overrides: Overrides = (),
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        upload: bool = True,
        include: Iterable[str | os.PathLike[str]] = (),
    ) -> records.Job:
        """Has a recipe checked and queued. Without `upload`, paths are on the daemon's machine."""
        with tempfile.TemporaryDirectory() as folder:
            loaded = load_recipe(recipe, overrides, objects=(objects := Objects(Path(folder))))
            if objects and not upload:
                raise InputError("a recipe with Python objects must be uploaded; set upload=True")
            objects.write()
            tree, id, cwd = msgspec.to_builtins(loaded), None, "."
            if upload:
                archive = JobArchive(recipe, loaded, map(Path, include))
                tree, id, cwd = archive.tree, self._upload(archive), archive.cwd
        name = name or recipe_name(recipe)[:100]
        submission = records.Submission(tree, name, id, cwd, _variables(loaded.run.env, env))
        return self._call("POST", "/jobs", records.Job, submission, SUBMIT_TIMEOUT_S)

    def jobs(self, limit: int = 50) -> list[records.Job]:
        """Lists all jobs that have not ended, and the latest `limit` that have; newest first."""
        return self._call("GET", f"/jobs?limit={limit}", list[records.Job])

    def status(self, job: int) -> records.Job:
        return self._call("GET", f"/jobs/{job}", records.Job)

    def settings(self, job: int) -> list[Setting]:
        """Every key of the job's recipe, without secrets."""
        return self._call("GET", f"/jobs/{job}/settings", list[Setting])

    def wait(self, job: int, timeout_s: float | None = None) -> records.Job:
        """Returns the job once it has ended, in whatever state. Raises TimeoutError."""
        began = time.monotonic()
        while not (found := self._poll(f"/jobs/{job}", records.Job)).has_ended:
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                raise TimeoutError(f"job {job} is still {found.state} after {timeout_s:g} s")
            time.sleep(POLL_S)
        return found

    def logs(self, job: int, role: str | None = None, follow: bool = False) -> Iterator[str]:
        """Yields a job's or a role's log in pieces, with `follow` until the job ends."""
        offset = 0
        while True:
            path = f"/jobs/{job}/logs?" + urlencode({"offset": offset, "role": role or ""})
            log = (
                self._poll(path, records.Log)
                if follow and offset
                else self._call("GET", path, records.Log)
            )
            if log.text:
                yield log.text
            if log.ended or not (log.text or follow):
                return
            offset = log.offset
            time.sleep(0 if log.text else POLL_S)

    def cancel(self, job: int) -> records.Job:
        """Cancels a job. A running one first writes a checkpoint; a second call kills it."""
        return self._call("POST", f"/jobs/{job}/cancel", records.Job)

    def resume(self, job: int, env: Mapping[str, str] | None = None) -> records.Job:
        """Queues a cancelled or failed job again, with its variables' current values here."""
        variables = _variables(self.status(job).env, env)
        return self._call("POST", f"/jobs/{job}/resume", records.Job, records.Resumption(variables))

    def scale(self, job: int, engines: int) -> records.Job:
        return self._call("POST", f"/jobs/{job}/scale", records.Job, records.Scaling(engines))

    def remove(self, job: int) -> None:
        with self._stream("DELETE", f"/jobs/{job}"):
            pass

    def download(
        self, job: int, folder: str | os.PathLike[str], everything: bool = False
    ) -> list[Path]:
        """Copies the run directory, with only its latest weights unless `everything`."""
        target, found = Path(folder), self.status(job)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder; choose another")
        names = [
            each.path for each in self._call("GET", f"/jobs/{job}/files", list[records.FileEntry])
        ]
        if not names:
            raise InputError(f"job {job} has no results: it is {found.state}")
        names = names if everything else without_bulk(names)
        return [self._fetch(job, name, within(target, name)) for name in names]

    def _upload(self, archive: JobArchive) -> str:
        if archive.size > (limit := self._call("GET", "/info", records.Info).max_upload_bytes):
            raise InputError(
                f"the job's files are {archive.size / 2**20:,.1f} MiB, and the daemon takes "
                f"{limit >> 20:,}; put them on its machine and use --no-upload, "
                "or raise its --max-upload-mib"
            )
        if archive.left_out:
            names = shorten(", ".join(map(str, archive.left_out)), 300)
            warnings.warn(
                f"not sent (too large, unreadable, or a link to a folder): {names}", stacklevel=3
            )
        with tempfile.TemporaryFile() as file:
            archive.write(file)
            file.seek(0)
            return self._call("POST", "/uploads", records.Upload, file, SUBMIT_TIMEOUT_S).id

    def _fetch(self, job: int, name: str, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        route = f"/jobs/{job}/files/{quote(name)}"
        with unpublished(path).open("wb") as file, self._stream("GET", route) as reply:
            file.writelines(reply.iter_bytes())
        return unpublished(path).replace(path)

    def _poll(self, path: str, kind: type[Answer]) -> Answer:
        """Sends a GET request, again and again while the daemon is down, for up to OUTAGE_S."""
        deadline = time.monotonic() + OUTAGE_S
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                return self._call("GET", path, kind)
            time.sleep(POLL_S)
        return self._call("GET", path, kind)

    def _call(
        self,
        method: str,
        path: str,
        kind: type[Answer],
        body: Body = None,
        limit_s: int = TIMEOUT_S,
    ) -> Answer:
        with self._stream(method, path, body, limit_s) as reply:
            data = reply.read()
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RunError(f"{self.url} is not a Tailrace daemon of this version") from None

    @contextmanager
    def _stream(
        self, method: str, path: str, body: Body = None, limit_s: int = TIMEOUT_S
    ) -> Iterator[httpx.Response]:
        """Yields a successful response. It follows no redirect, which could leak the token."""
        if " " in path or not path.isprintable():
            raise InputError(f"a job is named by its id, not as in {shorten(path, 40)}")
        headers = {"Authorization": f"Bearer {self.token}".rstrip()}
        if body:
            is_record = isinstance(body, msgspec.Struct)
            headers["Content-Type"] = f"application/{'json' if is_record else 'octet-stream'}"
        try:
            with httpx.stream(
                method,
                self.url + path,
                content=_encoded(body) if isinstance(body, msgspec.Struct) else body,
                headers=headers,
                timeout=limit_s,
                proxy=self._proxy,
                verify=self._tls,
                trust_env=False,
            ) as reply:
                if not reply.is_success:
                    raise self._refusal(reply)
                try:
                    yield reply
                except httpx.RequestError as error:
                    raise UnreachableError(f"the daemon's answer was cut short: {error}") from None
        except (httpx.RequestError, httpx.InvalidURL) as error:
            raise UnreachableError(
                f"no daemon answers at {self.url} ({str(error) or type(error).__name__}); "
                "run `tailrace serve`, or set TAILRACE_URL"
            ) from None

    def _refusal(self, reply: httpx.Response) -> InputError | RunError:
        code, reason = reply.status_code, reply.reason_phrase
        if code == 401:
            return InputError(f"the daemon at {self.url} refuses the token; {self._token_hint}")
        try:
            detail = msgspec.json.decode(reply.read(), type=records.Problem).detail
        except (msgspec.DecodeError, UnicodeDecodeError):
            return RunError(f"{self.url} is not a Tailrace daemon: it answers {code} {reason}")
        return (InputError if code < 500 else RunError)(detail)


def without_bulk(names: list[str]) -> list[str]:
    """Drops the checkpoints and weights, but for each policy's `final/` or else newest export."""
    parts = {name: found.groups() for name in names if (found := _RUN_PATH.match(name))}
    finished = {policy for policy, _, other in parts.values() if other == "final"}
    newest: dict[str, int] = {}
    for policy, version, _ in parts.values():
        if version and policy not in finished:
            newest[policy] = max(newest.get(policy, 0), int(version))
    return [
        name
        for name, (policy, version, other) in parts.items()
        if (int(version) == newest.get(policy) if version else other not in _BULKY)
    ]


def _variables(names: Iterable[str], given: Mapping[str, str] | None) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ} | dict(given or {})


def _encoded(body: msgspec.Struct) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise InputError("a path, name or variable of the job is not UTF-8 text") from None


def _proxy_for(url: str) -> str | None:
    """Returns the environment's proxy for `url`; loopback takes none. Refuses a malformed URL."""
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    if not host:
        raise InputError(f"TAILRACE_URL must be http://HOST:PORT, not {shorten(repr(url), 80)}")
    try:
        is_loopback = ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = host == "localhost"
    # httpx would also read ALL_PROXY, and raises for some entries of NO_PROXY, such as [::1].
    if is_loopback or proxy_bypass(parts.netloc) or not (proxy := getproxies().get(parts.scheme)):
        return None
    if "://" in proxy and not proxy.lower().startswith(("http://", "https://")):
        raise RunError(f"{parts.scheme}_proxy is not an HTTP proxy; add {host} to no_proxy")
    return proxy if "://" in proxy else f"http://{proxy}"
