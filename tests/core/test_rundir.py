import pytest

from tailrace.core.errors import InputError
from tailrace.core.rundir import RunDir, new_run_dir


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


def test_runs_without_a_folder_each_get_their_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert [new_run_dir("demo").path.name for _ in range(3)] == ["demo", "demo-2", "demo-3"]
