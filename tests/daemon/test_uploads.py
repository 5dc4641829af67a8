"""A job's files, from the sender's disk to the daemon's, and its results on the way back."""

import io
import os
import tarfile

import pytest

from tailrace.core.errors import InputError
from tailrace.core.recipe.loading import load_recipe
from tailrace.daemon.archive import MAX_CODE_FILE_BYTES, JobArchive
from tailrace.daemon.client import without_bulk
from tailrace.daemon.submission import Uploads


@pytest.fixture
def uploads(tmp_path):
    return Uploads(tmp_path / "uploads", 1 << 20)


def test_code_and_data_arrive_and_secrets_runs_and_environments_stay(
    tmp_path, uploads, monkeypatch
):
    sent = ["project/reward.py", "project/lib/é b.py", "data/rows.jsonl", "project/recipe.toml"]
    kept = [".env", "venv/pyvenv.cfg", "runs/a/generated.txt", "notes/todo", "a.log", "large"]
    for name in [*sent, "data/other.jsonl", *(f"project/{each}" for each in kept)]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    monkeypatch.chdir(project := tmp_path / "project")
    os.truncate("large", MAX_CODE_FILE_BYTES + 1)
    (project / ".tailraceignore").write_bytes(b"\xef\xbb\xbfnotes/\r\n*.log\r\n")
    (project / "recipe.toml").write_text(
        f'model.name = "org/model"\ndata.train = "{tmp_path}/data/rows.jsonl"\n'
        'reward.fn = "reward.py:score"'
    )
    archive, file = JobArchive("recipe.toml", load_recipe("recipe.toml")), io.BytesIO()
    archive.write(file)
    assert file.tell() <= archive.size
    file.seek(0)
    cwd = uploads.take(id := uploads.add(file)).files / archive.cwd

    arrived = {str(p.relative_to(cwd.parent)) for p in cwd.parent.rglob("*") if p.is_file()}
    assert (arrived, archive.left_out) == (set(sent), [project / "large"])
    recipe = load_recipe(archive.tree, (), cwd)
    assert os.path.samefile(recipe.data.train, cwd.parent / "data/rows.jsonl")  # noqa: PTH121
    assert (recipe.model.name, recipe.reward.fn) == ("org/model", f"{cwd}/reward.py:score")
    with pytest.raises(InputError, match="it was used"):
        uploads.take(id)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("../../../out", tarfile.REGTYPE),
        ("{tmp}/out", tarfile.REGTYPE),
        ("link", tarfile.SYMTYPE),
        ("link", tarfile.LNKTYPE),
        ("pipe", tarfile.FIFOTYPE),
        ("x" * 300, tarfile.REGTYPE),
    ],
)
def test_only_plain_files_within_the_upload_are_unpacked(tmp_path, uploads, name, kind):
    member, archive = tarfile.TarInfo(name.format(tmp=tmp_path)), io.BytesIO()
    member.type, member.linkname = kind, str(tmp_path)
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(member)
    archive.seek(0)
    with pytest.raises(InputError, match=r"not a plain|not a relative path"):
        uploads.add(archive)
    assert list(tmp_path.rglob("*")) == [uploads.path]


def test_a_download_has_the_latest_weights_of_every_policy():
    wanted = [
        "metrics.jsonl",
        "exports/version-10/model.safetensors",
        "policies/checker/metrics.jsonl",
        "policies/checker/exports/version-4/model.safetensors",
        "policies/done/final/model.safetensors",
    ]
    bulk = [
        "exports/version-9/model.safetensors",
        "checkpoints/version-10/manifest.json",
        "policies/checker/exports/version-2/model.safetensors",
        "policies/checker/weights/version-4/model.safetensors",
        "policies/done/exports/version-7/model.safetensors",
    ]
    assert without_bulk(wanted + bulk) == wanted
