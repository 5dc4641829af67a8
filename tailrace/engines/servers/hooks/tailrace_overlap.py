"""Has a pause finish the step that is under way. A plugin that runs in SGLang, without Tailrace.

SGLang's overlap scheduler launches a step before it reads the tokens of the one before. A pause
that keeps the cache leaves that step unread, so its tokens would be sent after the update, under
the label of weights that did not sample them. Here they are sent at the pause. The loop then goes
on as it does whenever it reads a step early.
"""

from typing import Any

from sglang.srt.plugins.hook_registry import HookRegistry, HookType


def _pause(plain: Any, scheduler: Any, order: Any) -> None:
    plain(scheduler, order)
    if order.mode == "in_place" and scheduler.inflight_steps:
        step = scheduler.inflight_steps.popleft()
        scheduler.process_batch_result(step.batch, step.result)


def _reads_early(plain: Any, scheduler: Any, last_batch: Any) -> Any:
    from sglang.srt.managers.scheduler_components.inflight_steps import InflightStep

    if last_batch is None or scheduler.inflight_steps:
        return plain(scheduler, last_batch)
    scheduler.inflight_steps.push(InflightStep(None, None))  # In place of the one that was read.
    return True


def _read(plain: Any, scheduler: Any, batch: Any, result: Any) -> None:
    if batch is not None:
        plain(scheduler, batch, result)


def _describe(plain: Any, scheduler: Any, order: Any) -> Any:
    # SGLang only logs a hook that it cannot apply, so its description says whether all are there.
    answer = plain(scheduler, order)
    hooked = (hasattr(getattr(scheduler, name, None), "__wrapped__") for name in _HOOKS)
    answer.internal_state["tailrace_overlap"] = all(hooked)
    return answer


_HOOKS = {
    "pause_generation": _pause,
    "should_process_last_batch_early": _reads_early,
    "process_batch_result": _read,
    "get_internal_state": _describe,
}


def install() -> None:
    for name, hook in _HOOKS.items():
        target = f"sglang.srt.managers.scheduler.Scheduler.{name}"
        HookRegistry.register(target, hook, HookType.AROUND)
