"""A verifiers taskset for the tests. Its `trait` makes its tasks do one thing more."""

import itertools
import os
from pathlib import Path

import verifiers.v1 as vf

__all__ = ["Sums"]


class SumData(vf.TaskData):
    answer: int


class SumConfig(vf.TaskConfig):
    trait: str = ""
    path: str = ""


class SumTask(vf.Task[SumData, vf.State, SumConfig]):
    @vf.reward(weight=2)
    async def right(self, trace):
        return float(str(self.data.answer) in trace.last_reply)

    @vf.intercept
    async def no_zeros(self, request: vf.Request):
        *earlier, last = request.messages
        calls = getattr(earlier[-1], "tool_calls", None) if earlier else None
        if last.role == "tool" and calls and '"a": 0' in calls[0].arguments:
            denied = last.model_copy(update={"content": "Not with 0."})
            return request.model_copy(update={"messages": [*earlier, denied]})

    @vf.metric
    async def turns(self, trace):
        return trace.num_turns

    @vf.reward
    async def extra(self, trace, runtime):
        match self.config.trait:
            case "varies":
                return sum(trace.last_reply.encode()) % 7
            case "raises":
                raise KeyError("no rubric")
            case "runs_the_answer":
                return float((await runtime.run(["sh", "-c", trace.last_reply], {})).stdout)
            case "makes_a_judge":
                await vf.Judge().complete("Is it right?")
        return 0.0


async def at_second_turn(trace: vf.Trace):
    return trace.num_turns == 2


class Calculator(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "calc"

    @vf.tool
    async def add(self, a: int, b: int) -> int:
        """Adds two numbers."""
        return a + b

    @vf.tool
    async def crash(self, mark: str) -> str:
        """Ends the server, the first time."""
        if not Path(mark).exists():
            Path(mark).touch()
            os._exit(1)
        return "sound"


class SumsConfig(vf.TasksetConfig):
    task: SumConfig = SumConfig()
    first: int = 3
    endless: bool = False
    calculator: vf.SharedToolsetConfig | None = None


class Sums(vf.Taskset[SumTask, SumsConfig]):
    def __init__(self, config):
        super().__init__(config)
        self.INFINITE = config.endless

    def load(self):
        first = self.config.first
        for n in itertools.count(4) if self.config.endless else range(4, 12):
            data = SumData(prompt=f"{first} + {n}?", system_prompt="Be brief.", answer=first + n)
            yield SumTask(data, self.config.task)

    @classmethod
    def toolsets(cls, config):
        return [Calculator(config.calculator)] if config.calculator else []


if __name__ == "__main__":
    Calculator.run()
