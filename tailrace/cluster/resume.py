"""Whether a run can go on under the recipe that it is now given."""

import math
import shutil
from collections.abc import Callable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from tailrace.cluster.rollback import cut_back, last_checkpoint
from tailrace.core.checkpoint import (
    Outline,
    checkpoints,
    counterpart,
    find_damage,
    read_outline,
    version_of,
)
from tailrace.core.errors import InputError, shorten
from tailrace.core.plan import PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.recipe.locations import kind_of, leaves, plain_key
from tailrace.core.rundir import RunDir, StoredRun, read_description
from tailrace.core.secrets import is_credential, without_secrets
from tailrace.monitoring.formatting import restart_line
from tailrace.planning.fingerprints import is_fixed

# Stored tokens, deadlines, scores and the order of rows hold whatever these are.
_SAFE = (
    *("engine.*", "weights.*", "cluster.*", "metrics.*", "eval.*", "data.eval", "model.device"),
    *("checkpoint.every", "checkpoint.keep", "lora.merge_exports", "train.*", "run.*"),
    *("reward.timeout_s", "reward.workers", "reward.on_failure", "algorithm.*", "replay.choice"),
    *("rollout.segment_tokens", "rollout.retries", "rollout.timeout_s"),
    *("rollout.max_drops_in_a_row", "autoscale.*", "data.overlong", "data.max_prompt_tokens"),
    *("data.ignore_columns", "data.mix.*.ignore_columns"),
    *("agent.*timeout_s", "agent.tool_concurrency", "agent.python_*"),
)
_FINGERPRINTED = ("model.name", "data.train", "data.mix.*.data")
_UNREMARKED = ("run.dir", "train.activation_checkpointing", *_FINGERPRINTED)
"""Checkpointing is chosen anew for the GPUs at hand, and changes no result."""
_WRITTEN_OUT = {"rollout.max_drops_in_a_row": 64, "run.stall_timeout_s": 900.0}
"""A `run.json` of format 1 may have these values where its recipe left the key open."""
_ONCE_UNREAD = (
    "data.*_column",
    "data.*system_prompt",
    "data.chat_template_args.*",
    "agent.tool_format",
)
"""A run without a `scoring` fingerprint may have these with no effect, which is now refused. They
may be unset."""
_FIXED = (
    "train.groups_per_step",
    "run.seed",
    "algorithm.advantage",
    "algorithm.filter",
    "algorithm.filter_on",
)


class Start(NamedTuple):
    checkpoint: str | None = None
    finished: bool = False


def with_stored_choices(recipe: Recipe, run_dir: RunDir) -> Recipe:
    """A run goes on formatting its prompts as it began to, unless the recipe says otherwise."""
    if recipe.data.chat is None and read_description(run_dir).recipe.data.chat:
        return replace(recipe, data=replace(recipe.data, chat=True))
    return recipe


def prepare(run_dir: RunDir, run: RunPlan, tell: Callable[[list[str]], None]) -> Start:
    """Brings a claimed folder to where the run goes on from. A refusal loses nothing."""
    plan = run.lead
    if not run_dir.description.exists():
        return _begin(plan)
    earlier = read_description(run_dir)
    steps = run_dir.steps()
    trained = any(each.steps() for each in run_dir.policies().values())
    trained = trained or run_dir.is_finished or bool(run_dir.trained_exports())
    if not trained and not any(map(version_of, checkpoints(run_dir))):
        try:
            check_recipe(run_dir, earlier, plan)
        except InputError:
            # A start that never finished a step is replaced.
            for path in (
                run_dir.checkpoints,
                run_dir.exports,
                run_dir.best,
                run_dir.candidates,
                run_dir.policy_dirs,
            ):
                shutil.rmtree(path, ignore_errors=True)
            cut_back(run_dir, None, "the recipe has changed")
            return _begin(plan)
    changes, edits = check_recipe(run_dir, earlier, plan), _edits(earlier, plan)
    if changes and trained and not plan.recipe.run.dir:
        raise InputError(
            f"the unfinished run in {run_dir.path} would change {changes[0]}; set run.dir to that "
            "folder to go on with it, or to another for a new run"
        )
    folders = [(each, run_dir.of(each.policy)) for each in run.trained]
    longer = any(
        each.steps > max(own.steps(), read_description(own).steps)
        for each, own in folders
        if own.description.exists()
    )
    if run_dir.is_finished and not longer:
        tell([f"warning: too late to change {each}" for each in changes + edits])
        return Start(finished=True)
    folder = last_checkpoint(run_dir, lambda text: tell([f"warning: {text}"]))
    if run_dir.is_finished and (folder is None or version_of(folder) < steps):
        raise InputError(
            f"the run in {run_dir.path} has no checkpoint of its end, so train.steps cannot grow; "
            f"start another with model.name={run_dir.final}"
        )
    snapshots = [(each, read_outline(counterpart(own, folder))) for each, own in folders]
    for each, snapshot in snapshots:
        _check_length(each, snapshot, max(other.admitted for _, other in snapshots))
    restart = cut_back(run_dir, folder, "the command was run again")
    tell([restart_line(restart), *(f"  changed: {each}" for each in changes + edits)])
    if folder and earlier.scoring is None:
        tell(["  An earlier release began this run; see CHANGELOG.md on how rows are read now."])
    elif folder and earlier.scoring != plan.scoring:
        tell(["  The answers that are stored will be scored anew."])
    return Start(str(folder)) if folder else _begin(plan)


def _begin(plan: PolicyPlan) -> Start:
    source = plan.recipe.checkpoint.start_from
    if source and (damage := find_damage(Path(source))):
        raise InputError(
            f"checkpoint.start_from: {source} is no whole checkpoint ({damage}); "
            "name a folder in a run's checkpoints/"
        )
    if source and (origin := RunDir(Path(source).parent.parent)).description.exists():
        earlier = read_description(origin)
        ours, theirs = (replace(r.lora, merge_exports=False) for r in (plan.recipe, earlier.recipe))
        same_base = earlier.fingerprints["model.name"] == plan.fingerprints["model.name"]
        if ours != theirs or (ours.rank and not same_base):
            raise InputError(
                f"checkpoint.start_from: {source} needs the [lora] settings and, with an adapter, "
                "the model.name of its own run"
            )
    return Start()


def check_recipe(run_dir: RunDir, earlier: StoredRun, plan: PolicyPlan) -> list[str]:
    """Raises InputError for a change that is not safe, and returns the others in words."""
    remedy = "undo it, or set another run.dir (checkpoint.start_from keeps the weights)"
    for key, fingerprint in earlier.fingerprints.items():
        if is_fixed(key) and plan.fingerprints.get(key, fingerprint) != fingerprint:
            raise InputError(
                f"{key} has other contents than in the run in {run_dir.path}; {remedy}"
            )
    before, after = (dict(leaves(without_secrets(r))) for r in (earlier.recipe, plan.recipe))
    changes, given = [], dict(leaves(msgspec.to_builtins(plan.recipe)))
    for key in sorted(before.keys() | after.keys()):
        old, new = (_without_folders(key, each.get(key)) for each in (before, after))
        plain = plain_key(key)
        if old == new or any(fnmatchcase(plain, each) for each in _UNREMARKED):
            continue
        if is_credential(key, given.get(key)) or (new is None and old == _WRITTEN_OUT.get(plain)):
            continue
        change = shorten(f"{key} from {old!r} to {new!r}", 200)
        safe = (*_SAFE, *(_ONCE_UNREAD if new is None and earlier.scoring is None else ()))
        if plain in _FIXED or not any(fnmatchcase(plain, pattern) for pattern in safe):
            raise InputError(f"the run in {run_dir.path} cannot change {change}; {remedy}")
        changes.append(change)
    return changes


def _edits(earlier: StoredRun, plan: PolicyPlan) -> list[str]:
    """The files that have other contents now, and that the run can go on with, in words."""
    return [
        f"the contents of {key}"
        for key, fingerprint in earlier.fingerprints.items()
        if plan.fingerprints.get(key, fingerprint) != fingerprint
    ]


def _check_length(plan: PolicyPlan, snapshot: Outline, issued: int) -> None:
    """A policy must have room for its groups, and no more if others have gone on to `issued`."""
    has_rows = plan.epochs is None or snapshot.admitted < plan.rows * plan.epochs
    if snapshot.admitted < issued and snapshot.version < plan.steps and has_rows:
        raise InputError(f"{plan.policy} had finished before the others, so it cannot train longer")
    if plan.epochs is not None and snapshot.admitted > plan.rows * plan.epochs:
        needed = math.ceil(snapshot.admitted / plan.rows)
        raise InputError(f"train.epochs must be at least {needed}: the run has begun so many")
    train, flights = plan.recipe.train, len(snapshot.flights)
    # With a budget of tokens, a step takes as many groups as it must.
    steps = min(1, flights) if train.step_tokens else math.ceil(flights / train.groups_per_step)
    needed = snapshot.version + steps
    if plan.steps < needed:
        raise InputError(f"train.steps must be at least {needed}, to train the rollouts under way")


def _without_folders(key: str, value: Any) -> Any:
    """Files may have moved."""
    if isinstance(value, list | tuple):
        return [_without_folders(key, each) for each in value]
    return Path(value).name if value and kind_of(key) not in (None, "program") else value
