"""A whole engine adapter, as small and slow as can be: one forward pass for each token."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any

import torch
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper

from tailrace import RunError
from tailrace.engines import (
    Abilities,
    Chunk,
    Engine,
    EngineSpec,
    FileSource,
    Health,
    Request,
    Sampling,
    WeightUpdate,
)


class PlainEngine(Engine):
    # Version 0 then comes as a file like the others, with `model.overrides` in its config.
    abilities = Abilities(starts_loaded=False)

    def __init__(self, spec: EngineSpec) -> None:
        self.spec, self.slots = spec, asyncio.Semaphore(spec.engine.max_sequences)
        self.model: Any = None
        self.version: int | None = None
        self.spare: dict[int, Any] = {}
        self.requests = self.tokens = self.interruptions = 0

    async def start(self) -> None:
        torch.set_num_threads(self.spec.threads)

    async def fetch(self, update: WeightUpdate) -> None:
        assert isinstance(update.source, FileSource)
        self.spare = {}
        try:
            model, report = await asyncio.to_thread(
                AutoModelForCausalLM.from_pretrained, update.source.path, output_loading_info=True
            )
        except OSError as error:
            raise RunError(f"cannot load version {update.version}: {error}") from error
        if report["missing_keys"]:
            raise RunError(f"version {update.version} lacks {report['missing_keys']}")
        self.spare = {update.version: model.to(self.spec.devices[0])}

    async def switch(self, version: int) -> None:
        if version not in self.spare:
            raise RunError(f"version {version} has not arrived")
        self.model, self.version = self.spare.pop(version), version

    async def generate(self, request: Request) -> AsyncGenerator[Chunk, None]:
        request.check(self.spec.model.context)
        made, began, end = [], self.interruptions, None
        generator = torch.Generator().manual_seed(request.seed)
        self.requests += 1
        try:
            async with self.slots:
                while end is None and self.interruptions == began:
                    token, logprob = self.draw(request.ids + made, request.sampling, generator)
                    made.append(token)
                    self.tokens += 1
                    if token in self.spec.model.stop_ids:
                        end = "stop"
                    elif len(made) == request.max_new_tokens:
                        end = "length"
                    yield Chunk([token], [logprob], self.version, end)
                    await asyncio.sleep(0)
            if end is None:
                yield Chunk([], [], self.version, "interrupted")
        finally:
            self.requests -= 1

    @torch.no_grad()
    def draw(self, ids: list[int], sampling: Sampling, generator: Any) -> tuple[int, float]:
        logits = self.model(torch.tensor([ids], device=self.model.device)).logits[:, -1]
        logits = logits.float().cpu() / (sampling.temperature or 1)
        top_k = 1 if sampling.temperature == 0 else sampling.top_k or logits.shape[-1]
        allowed = TopPLogitsWarper(sampling.top_p)(None, TopKLogitsWarper(top_k)(None, logits))
        token = int(torch.multinomial(allowed.softmax(-1), 1, generator=generator))
        return token, float(logits.log_softmax(-1)[0, token])

    async def interrupt(self) -> None:
        self.interruptions += 1

    def health(self) -> Health:
        return Health(self.version, running=self.requests, work_done=self.tokens)
