import fcntl
import stat
import subprocess
import sys

import pytest

from tailrace.core.errors import InputError
from tailrace.core.rundir import RunDir, default_run_dir, read_json, write_json, write_private


@pytest.mark.parametrize("name", ["metrics.jsonl", "final", "samples.jsonl", "weights"])
def test_nothing_that_a_folder_holds_is_overwritten(tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="choose another folder"), RunDir(tmp_path).claim():
        pass
    assert (tmp_path / name).read_text() == "mine"


def test_two_commands_cannot_share_a_folder(tmp_path):
    with (
        RunDir(tmp_path).claim(),
        pytest.raises(InputError, match="in use"),
        RunDir(tmp_path).claim(),
    ):
        pass


def test_a_plain_flock_as_earlier_releases_take_and_a_claim_exclude_each_other(tmp_path):
    with (tmp_path / ".lock").open("w") as file:
        with RunDir(tmp_path).claim(), pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="in use"), RunDir(tmp_path).claim():
            pass


def test_a_forked_child_that_exits_leaves_the_folder_locked(tmp_path):
    code = f"""
import os, sys
from tailrace.core.rundir import RunDir
with RunDir({str(tmp_path)!r}).claim():
    if not os.fork():
        sys.exit()
    os.wait()
    with RunDir({str(tmp_path)!r}).claim():
        pass
"""
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "in use by another command" in ended.stderr


def test_a_write_replaces_what_a_killed_one_left_and_a_private_file_stays_private(tmp_path):
    for name in ("a.json", ".a.json.partial", "key", ".key.partial"):
        (tmp_path / name).write_text("left")
    write_json(tmp_path / "a.json", [1])
    write_private(tmp_path / "key", b"secret")
    assert sorted(each.name for each in tmp_path.iterdir()) == ["a.json", "key"]
    assert read_json(tmp_path / "a.json", list[int]) == [1]
    assert (tmp_path / "key").read_bytes() == b"secret"
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600


def test_without_a_folder_an_unfinished_run_goes_on_and_a_finished_one_is_left(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    for name in ("demo", "demo-2", "demo-3"):
        run_dir = default_run_dir("demo")
        assert run_dir.path == tmp_path / "runs" / name
        run_dir.path.mkdir(parents=True)
        run_dir.description.touch()
        assert default_run_dir("demo").path == run_dir.path
        run_dir.final.mkdir()
