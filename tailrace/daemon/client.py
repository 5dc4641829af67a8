"""The Python client of the daemon."""

import http.client
import ipaddress
import os
import re
import shutil
import tempfile
import time
import urllib.request
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, TypeVar
from urllib.error import HTTPError
from urllib.parse import quote, urlencode, urlsplit

import msgspec

from tailrace.core.errors import InputError, RunError, describe, shorten
from tailrace.core.plan import LOOPBACK
from tailrace.core.recipe.loading import Overrides, RecipeSource, load_recipe, recipe_name
from tailrace.core.rundir import unpublished
from tailrace.daemon.archive import JobArchive
from tailrace.daemon.files import within
from tailrace.daemon.home import DEFAULT_PORT, Home
from tailrace.web.records import (
    FileEntry,
    Info,
    Job,
    Log,
    Problem,
    Resumption,
    Scaling,
    Submission,
    Upload,
    stored_token,
)

Answer = TypeVar("Answer")
POLL_S = 0.5
ANSWER_S, SUBMIT_S = 60.0, 900.0
OUTAGE_S = 60.0
"""How long `wait` and `logs` outlast a daemon that is being restarted."""
_PLACE = re.compile(r"(policies/[^/]+/|)(?:exports/version-(\d+)|([^/]+))")
"""In a run directory: a policy's folder, and then an export's version or another name."""
_BULKY = ("checkpoints", "exports", "weights")


class UnreachableError(RunError):
    pass


class Client:
    """Raises InputError for what the daemon refuses, and RunError if it does not answer."""

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        """By default from TAILRACE_URL and TAILRACE_TOKEN, or else from TAILRACE_HOME."""
        home = Home()
        usual = home.url.read_text() if home.url.exists() else f"http://{LOOPBACK}:{DEFAULT_PORT}"
        self.url = (url or os.environ.get("TAILRACE_URL") or usual).strip().rstrip("/")
        self.token = (
            token or os.environ.get("TAILRACE_TOKEN") or stored_token(home.token) or ""
        ).strip()
        self._token_hint = "set TAILRACE_TOKEN to the contents of its `token` file" + (
            "" if os.environ.get("TAILRACE_TOKEN") else f", or copy that to {home.token}"
        )
        if not (self.token.isascii() and self.token.isprintable()):
            raise InputError(f"the token has odd characters; {self._token_hint}")
        proxies = urllib.request.ProxyHandler({} if _is_loopback(self.url) else None)
        self._opener = urllib.request.build_opener(proxies)

    def submit(
        self,
        recipe: RecipeSource,
        overrides: Overrides = (),
        *,
        name: str | None = None,
        env: Mapping[str, str] | None = None,
        upload: bool = True,
        include: Iterable[str | os.PathLike[str]] = (),
    ) -> Job:
        """Returns once the job is checked and queued. Without `upload`, paths are the daemon's."""
        loaded = load_recipe(recipe, overrides)
        tree, id, cwd = msgspec.to_builtins(loaded), None, "."
        if upload:
            archive = JobArchive(recipe, loaded, map(Path, include))
            tree, id, cwd = archive.tree, self._upload(archive), archive.cwd
        name = name or recipe_name(recipe)[:100]
        submission = Submission(tree, name, id, cwd, _variables(loaded.run.env, env))
        return self._ask("POST", "/jobs", Job, submission, SUBMIT_S)

    def jobs(self, limit: int = 50) -> list[Job]:
        """All that have not ended, and the latest `limit` that have; newest first."""
        return self._ask("GET", f"/jobs?limit={limit}", list[Job])

    def status(self, job: int) -> Job:
        return self._ask("GET", f"/jobs/{job}", Job)

    def wait(self, job: int, timeout_s: float | None = None) -> Job:
        """Returns the job once it has ended, in whatever state. Raises TimeoutError."""
        began = time.monotonic()
        while not (found := self._insist(f"/jobs/{job}", Job)).has_ended:
            if timeout_s is not None and time.monotonic() - began > timeout_s:
                raise TimeoutError(f"job {job} is still {found.state} after {timeout_s:g} s")
            time.sleep(POLL_S)
        return found

    def logs(self, job: int, role: str | None = None, follow: bool = False) -> Iterator[str]:
        """The text so far in pieces, and with `follow` the rest as it comes."""
        offset = 0
        while True:
            path = f"/jobs/{job}/logs?" + urlencode({"offset": offset, "role": role or ""})
            log = self._insist(path, Log) if follow and offset else self._ask("GET", path, Log)
            if log.text:
                yield log.text
            if log.ended or not (log.text or follow):
                return
            offset = log.offset
            time.sleep(0 if log.text else POLL_S)

    def cancel(self, job: int) -> Job:
        """A running job first writes a checkpoint, unless it is cancelled a second time."""
        return self._ask("POST", f"/jobs/{job}/cancel", Job)

    def resume(self, job: int, env: Mapping[str, str] | None = None) -> Job:
        """Queues a cancelled or failed job again, with its variables as they now are here."""
        variables = _variables(self.status(job).env, env)
        return self._ask("POST", f"/jobs/{job}/resume", Job, Resumption(variables))

    def scale(self, job: int, engines: int) -> Job:
        return self._ask("POST", f"/jobs/{job}/scale", Job, Scaling(engines))

    def remove(self, job: int) -> None:
        with self._open("DELETE", f"/jobs/{job}"):
            pass

    def download(
        self, job: int, folder: str | os.PathLike[str], everything: bool = False
    ) -> list[Path]:
        """Copies the run directory, with only its latest weights unless `everything`."""
        target, found = Path(folder), self.status(job)
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise InputError(f"{target} is not an empty folder; choose another")
        names = [each.path for each in self._ask("GET", f"/jobs/{job}/files", list[FileEntry])]
        if not names:
            raise InputError(f"job {job} has no results: it is {found.state}")
        names = names if everything else without_bulk(names)
        return [self._fetch(job, name, within(target, name)) for name in names]

    def _upload(self, archive: JobArchive) -> str:
        if archive.size > (limit := self._ask("GET", "/info", Info).max_upload_bytes):
            raise InputError(
                f"the job's files are {archive.size / 2**20:,.1f} MiB, and the daemon takes "
                f"{limit >> 20:,}; put them on its machine and use --no-upload, "
                "or raise its --max-upload-mib"
            )
        if archive.left_out:
            names = shorten(", ".join(map(str, archive.left_out)), 300)
            warnings.warn(
                f"not sent, as large, unreadable or linked folders: {names}", stacklevel=3
            )
        with tempfile.TemporaryFile() as file:
            archive.write(file)
            file.seek(0)
            return self._ask("POST", "/uploads", Upload, file, SUBMIT_S).id

    def _fetch(self, job: int, name: str, path: Path) -> Path:
        path.parent.mkdir(parents=True, exist_ok=True)
        with (
            unpublished(path).open("wb") as file,
            self._open("GET", f"/jobs/{job}/files/{quote(name)}") as reply,
        ):
            shutil.copyfileobj(reply, file)
            if reply.length:
                raise RunError(f"the download of {name} was cut short")
        return unpublished(path).replace(path)

    def _insist(self, path: str, kind: type[Answer]) -> Answer:
        deadline = time.monotonic() + OUTAGE_S
        while time.monotonic() < deadline:
            with suppress(UnreachableError):
                return self._ask("GET", path, kind)
            time.sleep(POLL_S)
        return self._ask("GET", path, kind)

    def _ask(
        self,
        method: str,
        path: str,
        kind: type[Answer],
        body: Any = None,
        limit_s: float = ANSWER_S,
    ) -> Answer:
        with self._open(method, path, body, limit_s) as reply:
            data = reply.read()
        try:
            return msgspec.json.decode(data, type=kind)
        except (msgspec.DecodeError, UnicodeDecodeError):
            raise RunError(f"{self.url} is no Tailrace daemon of this version") from None

    @contextmanager
    def _open(
        self,
        method: str,
        path: str,
        body: msgspec.Struct | IO[bytes] | None = None,
        limit_s: float = ANSWER_S,
    ) -> Iterator[http.client.HTTPResponse]:
        request = urllib.request.Request(self.url + path, method=method)
        request.add_unredirected_header("Authorization", f"Bearer {self.token}")
        if isinstance(body, msgspec.Struct):
            request.data = _encoded(body)
            request.add_header("Content-Type", "application/json")
        elif body:
            request.data = body
            request.add_header("Content-Type", "application/octet-stream")
            request.add_header("Content-Length", str(os.fstat(body.fileno()).st_size))
        try:
            with self._opener.open(request, timeout=limit_s) as reply:
                yield reply
        except HTTPError as error:
            raise self._refusal(error) from None
        except http.client.InvalidURL:
            raise InputError(f"a job is named by its id, not as in {shorten(path, 40)}") from None
        except (
            urllib.error.URLError,
            ConnectionError,
            TimeoutError,
            http.client.HTTPException,
        ) as error:
            cause = getattr(error, "reason", None) or describe(error)
            raise UnreachableError(
                f"no daemon answers at {self.url} ({cause}); "
                "run `tailrace serve`, or set TAILRACE_URL"
            ) from None

    def _refusal(self, error: HTTPError) -> InputError | RunError:
        if error.code == 401:
            return InputError(f"the daemon at {self.url} refuses the token; {self._token_hint}")
        try:
            detail = msgspec.json.decode(error.read(), type=Problem).detail
        except (msgspec.DecodeError, UnicodeDecodeError):
            return RunError(
                f"{self.url} is no Tailrace daemon: it answers {error.code} {error.reason}"
            )
        return (InputError if error.code < 500 else RunError)(detail)


def without_bulk(names: list[str]) -> list[str]:
    """Of a run's files. Each policy keeps `final/`, or else its newest export."""
    places = {name: found.groups() for name in names if (found := _PLACE.match(name))}
    finished = {policy for policy, _, other in places.values() if other == "final"}
    newest: dict[str, int] = {}
    for policy, version, _ in places.values():
        if version and policy not in finished:
            newest[policy] = max(newest.get(policy, 0), int(version))
    return [
        name
        for name, (policy, version, other) in places.items()
        if (int(version) == newest.get(policy) if version else other not in _BULKY)
    ]


def _variables(names: Iterable[str], given: Mapping[str, str] | None) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ} | dict(given or {})


def _encoded(body: msgspec.Struct) -> bytes:
    try:
        return msgspec.json.encode(body)
    except UnicodeEncodeError:
        raise InputError("a path, name or variable of the job is not UTF-8 text") from None


def _is_loopback(url: str) -> bool:
    """Raises InputError for what is no URL."""
    try:
        parts = urlsplit(url)
        host = parts.hostname if parts.scheme in ("http", "https") and parts.port != 0 else None
    except ValueError:
        host = None
    if not host:
        raise InputError(f"TAILRACE_URL must be http://HOST:PORT, not {shorten(repr(url), 80)}")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
