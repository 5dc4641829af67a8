import pytest

from tailrace.core.errors import InputError
from tailrace.core.rundir import RunDir, default_run_dir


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
