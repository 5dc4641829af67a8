"""A run's plan, steps, evaluations, restarts and final summary as plain lines of text."""

import json
import math
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import partial

from tailrace.core.errors import counted, shorten
from tailrace.core.metrics import EvalMetrics, PolicyStatus, Restart, StepMetrics, Totals
from tailrace.core.objects.pickles import shown
from tailrace.core.plan import GPU_MARGIN, PolicyPlan, RunPlan
from tailrace.core.recipe.config import Recipe
from tailrace.core.records import Example
from tailrace.core.roles import held_by_trainer, stage_memory, stage_roles
from tailrace.core.rundir import RunDir
from tailrace.core.secrets import without_credentials
from tailrace.monitoring.progress import Overview, Progress

_NORMAL = ("stop", "stop_string", "length", "tool_call")
NO_SIGNAL = "all samples of each prompt have had the same reward, so nothing has been learned"


def duration(seconds: float) -> str:
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{rest:02}" if hours else f"{minutes}:{rest:02}"


def plan_lines(run: RunPlan, checking: bool = False) -> list[str]:
    """A run's opening lines. Only when `checking` do they mention the usual, fast path."""
    lead, *rest = run.policies.values()
    others = (line for each in rest for line in _policy_lines(each, checking))
    return [*_settings_lines(lead, checking), *others]


def _path_lines(plan: PolicyPlan, checking: bool) -> list[str]:
    path, reason = plan.model.path, plan.model.path_reason
    return [f"path     {path}: {reason}".removesuffix(": ")] if checking or path != "fast" else []


def _teacher_lines(plan: PolicyPlan, checking: bool) -> list[str]:
    if "teacher" not in plan.second_models:
        return []
    teacher, path = plan.recipe.teacher, _path_lines(plan.of_model("teacher"), checking)
    place = ", in the trainer" * ("teacher" in held_by_trainer(plan.recipe))
    return [f"teacher  {teacher.name}, weight {teacher.weight:g}{place}", *path]


def _critic_lines(plan: PolicyPlan, checking: bool) -> list[str]:
    if not plan.critic:
        return []
    warmup = f"{counted(plan.critic.warmup_steps, 'step')} of warm-up"
    if "critic" not in plan.second_models:
        return [f"critic   a value head on the policy; {warmup}"]
    path = _path_lines(plan.of_model("critic"), checking)
    return [f"critic   {plan.recipe.critic.name}, rate {plan.critic.lr:g}; {warmup}", *path]


def _settings_lines(plan: PolicyPlan, checking: bool) -> list[str]:
    recipe, placement = plan.recipe, plan.placement
    ranks = f"{recipe.train.ranks} trainer ranks" if recipe.train.ranks > 1 else "trainer"
    roles = [f"{ranks} on {_listed(placement.trainers)}"]
    for stage in stage_roles(plan).values():
        roles.append(f"{stage.title} on {placement.trainers[stage.beside_rank or 0]}")
    for kind, count in Counter(each.kind for each in plan.engines).items():
        pairs = zip(plan.engines, placement.engines, strict=True)
        places = [
            place
            for e, on in pairs
            if e.kind == kind
            for place in on or [without_credentials(str(e.url))]
        ]
        roles.append(f"{count} x {kind} engine on {_listed(places)}")
    roles += ["taking turns"] * plan.is_colocated
    sent = "adapter" if plan.sends_adapter else "merged weights" if plan.lora else "weights"
    files, agent = (name for each in recipe.train_sources() for name in each.files), recipe.agent
    rewards = (str(each.fn or each.model) for each in recipe.reward.all_parts().values())
    scored_by = _listed(rewards) or ("own" if recipe.has_reward else "none")
    acting = *(getattr(agent, each) for each in agent.drivers), *agent.tools
    acting += tuple(map(without_credentials, agent.mcp))
    limits = f"up to {agent.max_turns} turns and {plan.max_episode_tokens:,} tokens"
    lora = f", LoRA of rank {plan.lora.rank}" if plan.lora else ""
    revision = f" at {recipe.model.revision}" if recipe.model.revision else ""
    return [
        f"model    {recipe.model.name}{revision} ({plan.model.dtype}{lora})",
        *_path_lines(plan, checking),
        *_critic_lines(plan, checking),
        *_teacher_lines(plan, checking),
        f"data     {_listed(files)}, {plan.rows:,} rows; reward {scored_by}",
        *([f"agent    {_listed(filter(None, acting))}; {limits}"] if agent.is_set else []),
        *set_lines(plan),
        f"train    {counted(plan.steps, 'step')} of {recipe.train.groups_per_step} prompts x "
        f"{recipe.rollout.group_size} samples, up to {plan.max_new_tokens} new tokens, "
        f"rate {plan.lr:g}, staleness bound {recipe.staleness.bound}",
        f"method   {_methods(recipe)}",
        f"roles    {'; '.join(roles)}; {sent} by {placement.transport}",
        *(f"warning: {each}" for each in plan.warnings),
    ]


def set_lines(plan: PolicyPlan) -> list[str]:
    return [f"eval     {each.name}: {each.rows:,} rows x {each.samples}" for each in plan.evals]


def _policy_lines(plan: PolicyPlan, checking: bool) -> list[str]:
    if plan.frozen:
        places = _listed(e for each in plan.placement.engines for e in each) or "its servers"
        first = f"policy   {plan.policy}: {plan.recipe.model.name}, frozen, on {places}"
        return [first, *(f"  {line}" for line in _path_lines(plan, checking))]
    shown = ("model", "path", "critic", "teacher", "train", "method", "roles", "warning")
    lines = [f"  {line}" for line in _settings_lines(plan, checking) if line.startswith(shown)]
    return [f"policy   {plan.policy}, rewarded by {plan.reward_field!r}:", *lines]


def _methods(recipe: Recipe) -> str:
    algorithm, sampling, train = recipe.algorithm, recipe.sampling, recipe.train
    parts = {
        f"loss {algorithm.loss}": True,
        f"advantage {algorithm.advantage}": recipe.has_reward or algorithm.advantage != "grpo",
        "distillation": recipe.teacher.name,
        f"correction {algorithm.correction}": True,
        f"masks {_listed(algorithm.masks)}": algorithm.masks,
        f"{train.updates_per_step} updates a step": train.updates_per_step > 1,
        f"at least {train.step_tokens:,} tokens a step": train.step_tokens,
        f"prompts {sampling.prompts}, sizes {sampling.sizes}": sampling.is_adaptive,
        f"{sampling.keep} samples kept": sampling.keep,
        f"replay {recipe.replay.ratio:g}": recipe.replay.ratio,
    }
    return ", ".join(text for text, shown in parts.items() if shown)


def _listed(places: Iterable[str]) -> str:
    names = list(dict.fromkeys(map(shown, places)))
    if len(names) > 4 and names[0].startswith("cuda:"):
        first = int(names[0].removeprefix("cuda:"))
        if names == [f"cuda:{first + each}" for each in range(len(names))]:
            return f"{names[0]} to {names[-1]}"
    return ", ".join(names)


def memory_lines(run: RunPlan) -> list[str]:
    plan, memory = run.lead, run.lead.memory
    parts = [f"each trainer rank {_size(memory.trainer)}"]
    parts += [f"the {name} {_size(each)}" for name, each in stage_memory(plan).items()]
    for engine in {(each.kind, each.tensor_parallel): each for each in plan.engines}.values():
        copies = 2 if engine.kind == "builtin" and not plan.sends_adapter else 1
        weights = _size(copies * memory.weights / engine.tensor_parallel)
        sequence = _size(memory.sequence / engine.tensor_parallel)
        parts.append(f"each {engine.kind} GPU {weights} of weights, and {sequence} a sequence")
    unasked = ["The servers of engine.urls were not asked."] * any(e.url for e in plan.engines)
    return [f"memory   estimated for GPUs: {'; '.join(parts)}", *fit_lines(run), *unasked]


def fit_lines(run: RunPlan) -> list[str]:
    """How the job was fitted to its GPUs. On a CPU there is nothing to say."""
    lead, *rest = run.policies.values()
    lines = _fit_lines(lead)
    for each in rest:
        if more := _fit_lines(each):
            lines += [f"policy   {each.policy}:", *(f"  {line}" for line in more)]
    return lines


def _fit_lines(plan: PolicyPlan) -> list[str]:
    memory, lines = plan.memory, []
    if gpu := memory.gpu:
        free = f"{GPU_MARGIN:.0%} is kept free"
        lines.append(f"gpus     {gpu.bytes / 2**30:.4g} GiB each ({gpu.source}), of which {free}")
        lines += [f"         {name} holds {load_text(load)}" for name, load in memory.loads.items()]
    if memory.chosen:
        lines.append(f"chosen   {settings_text(memory.chosen)}")
    for engine in dict.fromkeys(plan.engines):
        longest = plan.model.longest
        if engine.cache_tokens and (count := engine.cache_tokens // longest) < engine.max_sequences:
            lines.append(
                f"cache    a {engine.kind} engine has room for {counted(count, 'sequence')} of "
                f"{longest:,} tokens, the longest, or up to {engine.max_sequences} shorter ones"
            )
    return lines


def load_text(load: Mapping[str, int]) -> str:
    parts = ", ".join(f"{name} {size / 2**30:,.1f}" for name, size in load.items())
    return f"{sum(load.values()) / 2**30:,.1f} GiB ({parts})"


def settings_text(settings: Mapping[str, object]) -> str:
    """Recipe keys and their values, written as overrides on the command line."""
    values = (v if isinstance(v, str) else json.dumps(v) for v in settings.values())
    return shlex.join(f"{key}={value}" for key, value in zip(settings, values, strict=True))


def _size(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{math.ceil(count / 2**20)} MiB"


def signals(step: StepMetrics, has_reward: bool) -> dict[str, float]:
    """What the policy learns from, by its name in lines: its reward, its teacher, or both."""
    values = {"reward": step.reward_mean if has_reward else None, "teacher KL": step.teacher_kl}
    return {name: value for name, value in values.items() if value is not None}


def step_line(step: StepMetrics, steps: int, has_reward: bool) -> str:
    remarks = {
        f"{step.dropped_groups} groups dropped": step.dropped_groups,
        f"{step.reward_failures} rewards failed": step.reward_failures,
        f"{len(step.replayed_groups)} replayed": step.replayed_groups,
        "skipped: the gradient is not finite": step.nonfinite,
    }
    return "  ".join(
        [
            f"[{duration(step.elapsed_s)}] step {step.step:>{len(str(steps))}}/{steps}",
            *(f"{name} {value:.3f}" for name, value in signals(step, has_reward).items()),
            f"{step.trained_tokens / max(step.step_s, 1e-3):,.0f} tok/s",
            f"age {step.staleness_mean:.1f} (max {step.staleness_max})",
            f"{step.finished_fraction:.0%} ended",
            *(text for text, shown in remarks.items() if shown),
        ]
    )


def _reward(value: float | None) -> str:
    return "failed" if value is None else f"{value:.3f}"


def eval_line(result: EvalMetrics, has_reward: bool) -> str:
    sources = list(result.reward_by_source.items())[:8]
    head = f"[{duration(result.elapsed_s)}] {result.name}, version {result.version}:  "
    if not has_reward:
        return f"{head}{result.finished_fraction:.0%} ended  {result.tokens_mean:.1f} tokens long"
    return (
        f"{head}reward {_reward(result.reward_mean)}  avg@{result.k} {result.avg_at_k:.3f}  "
        f"pass@{result.k} {result.pass_at_k:.3f}"
        + "".join(f"  {source} {value:.3f}" for source, value in sources if len(sources) > 1)
        + (f"  {result.reward_failures} rewards failed" if result.reward_failures else "")
        + (f"  {result.skipped_rows} rows skipped" if result.skipped_rows else "")
    )


def restart_line(restart: Restart) -> str:
    if restart.role != "all":
        return f"warning: {restart.cause}; replacing it"
    return (
        f"Resuming from version {restart.version}, since {restart.cause}; rolled back: "
        f"{counted(restart.rolled_back_steps, 'step')}, {restart.rolled_back_tokens:,} tokens."
    )


def problem_counts(totals: Totals) -> list[str]:
    counts = {
        "groups dropped": totals.drops,
        "reward failures": totals.reward_failures,
        "episodes ended by": {k: n for k, n in totals.stop_reasons.items() if k not in _NORMAL},
        "in episodes": {k: n for k, n in totals.events.items() if k not in _NORMAL},
    }
    return [
        f"{title}: {', '.join(f'{count} {kind}' for kind, count in kinds.items())}"
        for title, kinds in counts.items()
        if kinds
    ] + ([f"steps skipped as not finite: {totals.nonfinite_steps}"] * bool(totals.nonfinite_steps))


def summary_lines(
    progress: Progress, overview: Overview, run_dir: RunDir, samples: bool = True
) -> list[str]:
    status, first, last = progress.status, progress.first_step, progress.last_step
    if status is None or first is None or last is None:
        return []
    totals, elapsed_s = status.totals, overview.elapsed_s
    lines = [
        "",
        f"{'Done' if status.phase == 'done' else 'Stopped'} after {counted(last.step, 'step')} in "
        f"{duration(elapsed_s)}; {totals.trained_tokens:,} tokens trained, the oldest of age "
        f"{max(totals.token_ages)}.",
    ]
    began, has_reward = signals(first, overview.has_reward), overview.has_reward
    for name, value in signals(last, has_reward).items():
        lines.append(f"  training {name}: {began.get(name, value):.3f} -> {value:.3f}")
    for name, before in progress.first_evals.items() if has_reward else ():
        after = progress.last_evals[name]
        change = "" if after is before else f" -> {_reward(after.reward_mean)}"
        when = "" if after.version == last.step else f" at version {after.version}"
        lines.append(f"  {name} reward: {_reward(before.reward_mean)}{change}{when}")
    lines += [f"  {line}" for line in problem_counts(totals)]
    if status.first_reward_failure:
        lines.append(f"  the first: {status.first_reward_failure}")
    if not progress.steps_with_signal:
        lines.append(f"  warning: {NO_SIGNAL}")
    if overview.bottleneck:
        lines.append(f"  {overview.summary}")
    lines += _sample_lines(progress, status, has_reward) if samples else []
    return [*lines, "", f"Weights: {run_dir.weights_of(status.version)}"]


def _sample_lines(progress: Progress, status: PolicyStatus, has_reward: bool) -> list[str]:
    """Answers from before and after training: of an evaluation set, or else of the steps."""
    lines, line = [], partial(answer_line, has_reward=has_reward)
    for name, before in progress.first_evals.items():
        if (after := progress.last_evals[name]) is not before:
            for old, new in zip(before.examples, after.examples, strict=False):
                answers = line("before", old), line("after", new)
                lines += ["", f"  {old.prompt}", *answers]
            return lines
    for when, examples in (("before", status.first_examples), ("after", status.examples)):
        for example in examples[:2]:
            lines += ["", f"  {example.prompt}", line(when, example)]
    return lines


def answer_line(when: str, example: Example, has_reward: bool = True) -> str:
    reward = "failed" if example.reward is None else f"{example.reward:.3g}"
    return (
        f"    {when:<6} {f'[{reward}] ' * has_reward}{shorten(' '.join(example.text.split()), 160)}"
    )
