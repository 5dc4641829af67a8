"""The built-in engine's scheduler and runner, driven in this process."""

import contextlib
from collections import defaultdict
from unittest.mock import Mock, patch

import torch
from msgspec.structs import replace

from tailrace.engines.builtin import graphs
from tailrace.engines.builtin.kernels import cpu
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.conformance.bench import END, file_update
from tests.support.gpu import KIND, ON_GPU, graph_calls
from tests.support.plans import plan_for, spec_for


class Loop:
    def __init__(
        self,
        folder,
        slots=8,
        prefill=2048,
        stop_ids=(END,),
        device="cpu",
        cache=None,
        speculate=False,
        turns=False,
    ):
        model = {"device": "cpu" if device in ("cpu", "no gcc") else KIND, "dtype": "float32"}
        engine = {"max_sequences": slots, "prefill_tokens": prefill, "cache_tokens": cache}
        engine |= {"cuda_graphs": device in ("graphs", "kernels"), "speculate": speculate}
        plan = plan_for(folder, model=model, engine=engine)
        spec = spec_for(replace(plan, model=replace(plan.model, stop_ids=stop_ids)))
        with contextlib.ExitStack() as stack:
            if device == "graphs" and not ON_GPU:
                recording = Mock(wraps=torch, long=torch.long, cuda=graph_calls())
                stack.enter_context(patch.object(graphs, "torch", recording))
            if device == "no gcc":
                stack.enter_context(patch.object(cpu, "library", lambda: None))
            self.runner = Runner(replace(spec, has_turns=turns))
        self.scheduler = self.runner.scheduler()
        self.tokens, self.logprobs, self.ends = defaultdict(list), defaultdict(list), {}
        self.computed = self.passes = 0

    def run(self, steps=10_000):
        for _ in range(steps):
            if self.scheduler.idle:
                break
            step = self.scheduler.schedule()
            self.computed, self.passes = self.computed + len(step.tokens), self.passes + 1
            for event in self.scheduler.advance(step, self.runner.run(step)):
                self.tokens[event.request].append(event.token)
                self.logprobs[event.request].append(event.logprob)
                self.ends[event.request] = event.end

    def switch(self, model, path, recompute):
        self.runner.fetch(file_update(model, 1, path))
        self.runner.switch(1)
        self.scheduler.weights_changed(recompute)
