"""Which of the machine's files a sandboxed program can read: Python, and the system's libraries."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

# Not the whole of /usr, where many container images keep the user's project.
_SYSTEM = (
    *("/bin", "/lib", "/lib64", "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/libexec"),
    *("/usr/local/lib", "/usr/local/lib64", "/usr/share/zoneinfo", "/usr/share/fonts"),
    *("/etc/ld.so.cache", "/etc/alternatives", "/etc/fonts", "/nix/store"),
    *("/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"),
)
_STREAMS = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}


def package_folders() -> list[str]:
    """Without those of editable installs and PYTHONPATH, which hold the user's own files."""
    return [each for each in sys.path if Path(each).name in ("site-packages", "dist-packages")]


def sandbox_view() -> list[tuple[str, str, str]]:
    """What to show, hide or link, as `sandbox.run` takes it. A folder comes before its contents."""
    # Not the whole of a prefix: a project's folder may itself be the virtual environment.
    python = [sys.executable, f"{sys.prefix}/pyvenv.cfg", f"{sys.base_prefix}/lib"]
    python += [getattr(sys, "_base_executable", sys.executable), sysconfig.get_path("stdlib")]
    links = {Path("/dev", name): f"/proc/self/fd{number}" for name, number in _STREAMS.items()}
    wanted = [Path(each) for each in (*_SYSTEM, *python, *package_folders())]
    shown = {_follow(each.absolute(), links) for each in wanted if os.access(each, os.F_OK)}
    private = (Path.cwd(), Path(os.environ.get("HOME", "/")), Path(tempfile.gettempdir()))
    hidden = {each.resolve() for each in private if os.access(each, os.F_OK)} - shown
    view = []
    for path in sorted({*shown, *hidden, *links}):
        around = next((each for each in path.parents if each in shown or each in hidden), None)
        if path in hidden and around in shown:
            view.append(("hide", str(path), ""))
        elif path not in hidden and around not in shown:
            view.append(("link" if path in links else "show", str(path), links.get(path, "")))
    return view


def _follow(path: Path, links: dict[Path, str]) -> Path:
    """The real path. The symbolic links on the way to it are added to `links`."""
    real = Path("/")
    for part in path.parts[1:]:
        real = real.parent if part == ".." else real / part
        if real.is_symlink():
            links[real] = str(real.readlink())
            real = _follow(real.parent / links[real], links)
    return real
