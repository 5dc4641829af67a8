"""Resuming a run: checking its recipe, and cutting its folder back to the last checkpoint."""

import math
import os
import shutil
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import takewhile
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace.cluster.damage import find_damage
from tailrace.cluster.plans import is_fixed
from tailrace.core import checkpoint, rundir
from tailrace.core.checkpoint import Outline, checkpoints, counterpart, read_outline, version_of
from tailrace.core.columns import engine_columns
from tailrace.core.errors import InputError, shorten
from tailrace.core.metrics import Restart
from tailrace.core.plan import PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.schema import kind_of, leaves, on_resume, plain_key
from tailrace.core.rundir import RunDir, StoredRun
from tailrace.core.secrets import is_credential, without_secrets
from tailrace.monitoring.formatting import restart_line
from tailrace.monitoring.history import keep_cut_examples

_OLD_DEFAULTS = {"rollout.max_drops_in_a_row": 64, "run.stall_timeout_s": 900.0}
"""Values that earlier releases wrote into `run.json` where the recipe left the key unset."""
_ONCE_IGNORED = (
    "data.*_column",
    "data.*system_prompt",
    "data.chat_template_args.*",
    "agent.tool_format",
)
"""Keys that earlier releases, whose runs have no `scoring` fingerprint, accepted even where they
had no effect. That is refused now, so a resume of such a run may unset them."""


class Start(NamedTuple):
    """Where a run starts: at a checkpoint, at the beginning, or nowhere if it is finished."""

    checkpoint: str | None = None
    finished: bool = False


def with_stored_choices(recipe: Recipe, run_dir: RunDir) -> Recipe:
    """Keeps the chat formatting that the run began with, unless the recipe sets `data.chat`."""
    if recipe.data.chat is None and rundir.read_description(run_dir).recipe.data.chat:
        return replace(recipe, data=replace(recipe.data, chat=True))
    return recipe


def prepare(run_dir: RunDir, run: RunPlan, show: Callable[[list[str]], None]) -> Start:
    """Cuts a locked folder back to where the run resumes. A refusal deletes nothing."""
    plan = run.lead
    if not run_dir.description.exists():
        return _fresh_start(plan)
    stored = rundir.read_description(run_dir)
    steps = run_dir.steps()
    trained = any(each.steps() for each in run_dir.policies().values())
    trained = trained or run_dir.is_finished or bool(run_dir.trained_exports())
    if not trained and not any(map(version_of, checkpoints(run_dir))):
        try:
            _recipe_changes(run_dir, stored, plan)
        except InputError:
            # A run that never finished a step is replaced by one with the new recipe.
            for name in run_dir.policies():
                keep_cut_examples(run_dir, name, 0)
            models = run_dir.checkpoints, run_dir.exports, run_dir.best, run_dir.candidates
            for path in (*models, run_dir.policy_dirs):
                shutil.rmtree(path, ignore_errors=True)
            cut_back(run_dir, None, "the recipe has changed")
            return _fresh_start(plan)
    changes, edits = _recipe_changes(run_dir, stored, plan), _edited_files(stored, plan)
    if changes and trained and not plan.recipe.run.dir:
        raise InputError(
            f"the unfinished run in {run_dir.path} would change {changes[0]}; set run.dir to that "
            "folder to go on with it, or to another for a new run"
        )
    folders = [(each, run_dir.of(each.policy)) for each in run.trained]
    longer = any(
        each.steps > max(its_dir.steps(), rundir.read_description(its_dir).steps)
        for each, its_dir in folders
        if its_dir.description.exists()
    )
    if run_dir.is_finished and not longer:
        show([f"warning: too late to change {each}" for each in changes + edits])
        return Start(finished=True)
    folder = last_checkpoint(run_dir, lambda text: show([f"warning: {text}"]))
    if run_dir.is_finished and (folder is None or version_of(folder) < steps):
        raise InputError(
            f"the run in {run_dir.path} has no checkpoint of its end, so train.steps cannot grow; "
            f"start another with model.name={run_dir.final}"
        )
    snapshots = [(each, read_outline(counterpart(its_dir, folder))) for each, its_dir in folders]
    for each, snapshot in snapshots:
        _check_length(each, snapshot, max(other.admitted for _, other in snapshots))
    for each, its_dir in folders if folder else ():
        recorded = engine_columns(rundir.read_description(its_dir).recipe)
        if new := [e.name for e in engine_columns(each.recipe) if e not in recorded]:
            raise InputError(f"the stored rollouts lack {new[0]!r}; set another run.dir to use it")
    restart = cut_back(run_dir, folder, "the command was run again")
    show([restart_line(restart), *(f"  changed: {each}" for each in changes + edits)])
    if folder and stored.scoring is None:
        show(["  An earlier release began this run; see CHANGELOG.md on how rows are read now."])
    elif folder and stored.scoring != plan.scoring:
        show(["  The answers that are stored will be scored anew."])
    return Start(str(folder)) if folder else _fresh_start(plan)


def _fresh_start(plan: PolicyPlan) -> Start:
    """Starts at version 0, after checking `checkpoint.start_from` if that is set."""
    source = plan.recipe.checkpoint.start_from
    if source and (damage := find_damage(Path(source))):
        raise InputError(
            f"checkpoint.start_from: {source} is not a whole checkpoint ({damage}); "
            "name a folder in a run's checkpoints/"
        )
    if source and (origin := RunDir(Path(source).parent.parent)).description.exists():
        stored = rundir.read_description(origin)
        ours, theirs = (replace(r.lora, merge_exports=False) for r in (plan.recipe, stored.recipe))
        same_base = stored.fingerprints["model.name"] == plan.fingerprints["model.name"]
        if ours != theirs or (ours.rank and not same_base):
            raise InputError(
                f"checkpoint.start_from: {source} needs the [lora] settings and, with an adapter, "
                "the model.name of its own run"
            )
    return Start()


def _recipe_changes(run_dir: RunDir, stored: StoredRun, plan: PolicyPlan) -> list[str]:
    """Describes the keys that have changed. Raises InputError for one that must not change."""
    remedy = "undo it, or set another run.dir (checkpoint.start_from keeps the weights)"
    for key, fingerprint in stored.fingerprints.items():
        if is_fixed(key) and plan.fingerprints.get(key, fingerprint) != fingerprint:
            raise InputError(
                f"{key} has other contents than in the run in {run_dir.path}; {remedy}"
            )
    before, after = (dict(leaves(without_secrets(r))) for r in (stored.recipe, plan.recipe))
    changes, given = [], dict(leaves(msgspec.to_builtins(plan.recipe)))
    for key in sorted(before.keys() | after.keys()):
        old, new = (_without_folders(key, each.get(key)) for each in (before, after))
        plain = plain_key(key)
        # A model is known by its fingerprint, unless it is added or taken away.
        if kind_of(key) == "model" and key.endswith(".name") and bool(old) != bool(new):
            action = "add" if new else "drop"
            raise InputError(f"the run in {run_dir.path} cannot {action} {key}; {remedy}")
        if old == new or on_resume(key) == "ignored":
            continue
        if is_credential(key, given.get(key)) or (new is None and old == _OLD_DEFAULTS.get(plain)):
            continue
        change = shorten(f"{key} from {old!r} to {new!r}", 200)
        change = f"the text of {key}" if kind_of(key) == "template" else change
        may_unset = _ONCE_IGNORED if new is None and stored.scoring is None else ()
        if on_resume(key) == "fixed" and not any(fnmatchcase(plain, each) for each in may_unset):
            raise InputError(f"the run in {run_dir.path} cannot change {change}; {remedy}")
        changes.append(change)
    return changes


def _edited_files(stored: StoredRun, plan: PolicyPlan) -> list[str]:
    """Describes the files whose contents have changed since the run was last started."""
    return [
        f"the contents of {key}"
        for key, fingerprint in stored.fingerprints.items()
        if plan.fingerprints.get(key, fingerprint) != fingerprint
    ]


def _check_length(plan: PolicyPlan, snapshot: Outline, issued: int) -> None:
    """Refuses a length that leaves no room for the groups that were already admitted.

    `issued` is the most that any policy has admitted; one that stopped before that cannot go on.
    """
    has_rows = plan.epochs is None or snapshot.admitted < plan.rows * plan.epochs
    if snapshot.admitted < issued and snapshot.version < plan.steps and has_rows:
        raise InputError(f"{plan.policy} had finished before the others, so it cannot train longer")
    if plan.epochs is not None and snapshot.admitted > plan.rows * plan.epochs:
        needed = math.ceil(snapshot.admitted / plan.rows)
        raise InputError(f"train.epochs must be at least {needed}: the run is in that epoch")
    train, flights = plan.recipe.train, len(snapshot.flights)
    # With a budget of tokens, a step takes as many groups as it must.
    steps = min(1, flights) if train.step_tokens else math.ceil(flights / train.groups_per_step)
    needed = snapshot.version + steps
    if plan.steps < needed:
        raise InputError(f"train.steps must be at least {needed}, to train the rollouts under way")


def _without_folders(key: str, value: Any) -> Any:
    """Reduces paths to their file names, since files may move between two commands."""
    if isinstance(value, list | tuple):
        return [_without_folders(key, each) for each in value]
    is_path = value and kind_of(key) not in (None, "program", "template")
    return Path(value).name if is_path else value


def roll_back(
    run_dir: RunDir, cause: str, warn: Callable[[str], None]
) -> tuple[Path | None, Restart]:
    """Cuts the run back to its last usable checkpoint. Returns that, and what was lost."""
    folder = last_checkpoint(run_dir, warn)
    return folder, cut_back(run_dir, folder, cause)


def last_checkpoint(run_dir: RunDir, warn: Callable[[str], None]) -> Path | None:
    """The newest usable checkpoint. Damaged later ones are set aside, unless all are damaged."""
    damaged: dict[Path, str] = {}
    for folder in checkpoint.joint_checkpoints(run_dir):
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
    for name, each in run_dir.policies().items():
        lengths = read_outline(counterpart(each, folder)).account.lengths
        keep_cut_examples(run_dir, name, lengths.get(each.examples.name, 0))
    folders = reversed(run_dir.policies().values())
    restarts = [_cut_back(each, counterpart(each, folder), cause) for each in folders]
    steps = sum(each.rolled_back_steps for each in restarts)
    tokens = sum(each.rolled_back_tokens for each in restarts)
    return Restart("all", cause, restarts[-1].version, steps, tokens)


def _cut_back(run_dir: RunDir, folder: Path | None, cause: str) -> Restart:
    # A later checkpoint is incomplete: another policy never published its part of it.
    for later in takewhile(lambda each: each != folder, checkpoints(run_dir)):
        checkpoint.remove(later)
    snapshot = read_outline(folder)
    steps, kept = run_dir.steps(), snapshot.account.totals.generated_tokens
    lost = max(0, run_dir.generated() - kept)
    restart = Restart("all", cause, snapshot.version, steps - snapshot.version, lost)
    if run_dir.final.exists():
        shutil.rmtree(run_dir.export(steps), ignore_errors=True)
        run_dir.exports.mkdir(exist_ok=True)
        run_dir.final.rename(run_dir.export(steps))
    run_dir.finished.unlink(missing_ok=True)
    if rundir.unpublished(run_dir.best).exists() and not run_dir.best.exists():
        rundir.unpublished(run_dir.best).rename(run_dir.best)  # A kill came between two renames.
    if folder is None and run_dir.trained_exports():
        # Without a checkpoint, the exports are all that remains of the training so far.
        run_dir.exports.rename(aside := rundir.unused(run_dir.path / "set-aside"))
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
        os.truncate(run_dir.restarts, sum(map(len, rundir.read_lines(run_dir.restarts))))
    rundir.append_lines(run_dir.restarts, [restart])
    run_dir.counter.write_text(f"{kept:20}\n")
    return restart
