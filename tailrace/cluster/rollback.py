"""Cutting a run directory back to its last whole checkpoint."""

import os
import shutil
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

from tailrace.core.checkpoint import (
    checkpoints,
    counterpart,
    find_damage,
    joint_checkpoints,
    read_outline,
    remove,
)
from tailrace.core.errors import InputError
from tailrace.core.metrics import Restart
from tailrace.core.rundir import RunDir, append_lines, read_lines, unpublished, unused


def roll_back(
    run_dir: RunDir, cause: str, warn: Callable[[str], None]
) -> tuple[Path | None, Restart]:
    """Cuts the run back to its last usable checkpoint. Returns that, and what was lost."""
    folder = last_checkpoint(run_dir, warn)
    return folder, cut_back(run_dir, folder, cause)


def last_checkpoint(run_dir: RunDir, warn: Callable[[str], None]) -> Path | None:
    """The newest usable checkpoint. Damaged later ones are set aside, unless all are damaged."""
    damaged: dict[Path, str] = {}
    for folder in joint_checkpoints(run_dir):
        if damage := why_unusable(run_dir, folder):
            damaged[folder] = damage
            continue
        for path, why in damaged.items():
            aside = path.with_name(f"damaged-{path.name}")
            shutil.rmtree(aside, ignore_errors=True)
            path.rename(aside)
            warn(f"the checkpoint {path} is damaged ({why}); going back to {folder.name}")
        return folder
    for path, why in damaged.items():
        raise InputError(
            f"the checkpoint {path} is damaged ({why}), and there is no whole one before it; "
            "restore it, or choose another run.dir"
        )
    return None


def why_unusable(run_dir: RunDir, folder: Path) -> str | None:
    """Why the run cannot resume from this checkpoint, if so. It checks every policy's part."""
    for name, policy_dir in run_dir.policies().items():
        part = folder if policy_dir is run_dir else counterpart(policy_dir, folder)
        if not part:
            return f"for the policy {name}, its part is missing"
        if why := find_damage(part) or _truncated_history(policy_dir, part):
            return why if policy_dir is run_dir else f"for the policy {name}, {why}"
    return None


def _truncated_history(run_dir: RunDir, folder: Path) -> str | None:
    for name, length in read_outline(folder).account.lengths.items():
        path = run_dir.path / name
        # A resume does not read the samples, so the user may delete them to free space.
        needed = path not in (run_dir.samples, run_dir.examples)
        if needed and length > (path.stat().st_size if path.exists() else 0):
            return f"{name} is shorter than when the checkpoint was written"
    return None


def cut_back(run_dir: RunDir, folder: Path | None, cause: str) -> Restart:
    """Removes all that was written after the checkpoint, or everything if `folder` is None.

    It is safe to repeat. The result counts the steps and tokens that all policies have lost.
    """
    folders = reversed(run_dir.policies().values())
    restarts = [_cut_back(each, counterpart(each, folder), cause) for each in folders]
    steps = sum(each.rolled_back_steps for each in restarts)
    tokens = sum(each.rolled_back_tokens for each in restarts)
    return Restart("all", cause, restarts[-1].version, steps, tokens)


def _cut_back(run_dir: RunDir, folder: Path | None, cause: str) -> Restart:
    # A later checkpoint is incomplete: another policy never published its part of it.
    for later in takewhile(lambda each: each != folder, checkpoints(run_dir)):
        remove(later)
    snapshot = read_outline(folder)
    steps, kept = run_dir.steps(), snapshot.account.totals.generated_tokens
    lost = max(0, run_dir.generated() - kept)
    restart = Restart("all", cause, snapshot.version, steps - snapshot.version, lost)
    if run_dir.final.exists():
        shutil.rmtree(run_dir.export(steps), ignore_errors=True)
        run_dir.exports.mkdir(exist_ok=True)
        run_dir.final.rename(run_dir.export(steps))
    run_dir.finished.unlink(missing_ok=True)
    if unpublished(run_dir.best).exists() and not run_dir.best.exists():
        unpublished(run_dir.best).rename(run_dir.best)  # A kill came between two renames.
    if folder is None and run_dir.trained_exports():
        # Without a checkpoint, the exports are all that remains of the training so far.
        run_dir.exports.rename(aside := unused(run_dir.path / "set-aside"))
        for path in filter(Path.exists, run_dir.histories):
            shutil.copy(path, aside)
    # Later version numbers will be used again, for other weights.
    for path in [*run_dir.exports.glob("version-*"), *run_dir.candidates.glob("version-*")]:
        number = path.name.removeprefix("version-")
        if number.isdigit() and int(number) > snapshot.version:
            shutil.rmtree(path)
    for path in run_dir.eval_samples.glob("*-version-*.jsonl"):
        number = path.stem.rpartition("-")[2]
        if number.isdigit() and int(number) > snapshot.version:
            path.unlink()
    partial = [*run_dir.path.glob(".*.partial"), *run_dir.path.glob("*/.*.partial")]
    for path in [run_dir.weights, *partial]:
        shutil.rmtree(path, ignore_errors=True)
    for path in filter(Path.exists, run_dir.histories):
        os.truncate(path, min(path.stat().st_size, snapshot.account.lengths.get(path.name, 0)))
    if run_dir.restarts.exists():
        os.truncate(run_dir.restarts, sum(map(len, read_lines(run_dir.restarts))))
    append_lines(run_dir.restarts, [restart])
    run_dir.counter.write_text(f"{kept:20}\n")
    return restart
