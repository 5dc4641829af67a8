"""The adapter for SGLang."""

import contextlib
import json
import math
from collections.abc import AsyncGenerator
from pathlib import Path
from typing import Any

from tailrace.core.errors import InputError
from tailrace.core.plan import LOOPBACK
from tailrace.core.records import BroadcastSource, WeightUpdate
from tailrace.dataflow.weights.broadcast import SGLANG_GROUP, installed_version
from tailrace.dataflow.weights.flat import announced_buckets
from tailrace.engines.protocol import Request
from tailrace.engines.servers.client import Piece, Refused
from tailrace.engines.servers.engine import SPARE_CACHE_TOKENS, ServerEngine, server_abilities
from tailrace.engines.servers.images import NO_HOST, hook_settings

_CPU_FLAGS = (
    "--device=cpu",
    "--attention-backend=torch_native",
    "--sampling-backend=pytorch",
    "--cuda-graph-backend-decode=disabled",
    "--cuda-graph-backend-prefill=disabled",
    "--disable-overlap-schedule",
    "--lora-backend=torch_native",
)
_STATE_SLOTS = 5  # How many recurrent states SGLang keeps for each running sequence.
_UNUSABLE_TOKENS = 8  # SGLang reserves the last few positions of its context.


class SGLangEngine(ServerEngine):
    """Starts and drives an unpatched SGLang server, by its flags and HTTP routes."""

    abilities = server_abilities("sglang", temperatures=(1e-6, 1e6))
    name = "SGLang"
    versions = ">=0.5.23,<1.1"
    ready_path = "/model_info"  # /health and /ready fail during a pause.
    adapter_prefix = ""
    logprob_remedy = "without SGLANG_RETURN_ORIGINAL_LOGPROB"
    hook_remedy = "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE=tailrace_sglang"

    def _command(self, port: int) -> tuple[list[str], dict[str, str]]:
        spec, context = self._spec, self._context + _UNUSABLE_TOKENS
        # In a file, because any user can read a process's arguments.
        secret = Path(spec.scratch, "sglang.yaml")
        secret.write_text(f'admin-api-key: "{self._key}"\n')
        flags = [
            *("-m", "sglang.launch_server", "--config", str(secret)),
            f"--model-path={spec.model.folder}",
            f"--host={LOOPBACK}",
            f"--port={port}",
            f"--dtype={spec.model.dtype}",
            f"--tp-size={spec.engine.tensor_parallel}",
            f"--context-length={context}",
            f"--max-running-requests={spec.engine.max_sequences}",
            f"--random-seed={spec.seed % 2**31}",
            f"--allowed-media-domains={NO_HOST}",
            "--grammar-backend=none",
            "--log-level-http=warning",
            "--skip-tokenizer-init",
            "--skip-server-warmup",
            "--incremental-streaming-output",
        ]
        if changes := self._changed_settings():
            flags.append(f"--json-model-override-args={json.dumps(changes)}")
        is_old = (installed_version(spec.engine.python, "sglang") or "").startswith("0.")
        if not is_old:
            # Otherwise each flush unfreezes its heap, and garbage collection then takes a second.
            flags.append("--gc-freeze-on-idle-secs=0")
            flags.append("--no-allow-local-media-files")
        if spec.model.trust_remote_code:
            flags.append("--trust-remote-code")
        if spec.lora:
            flags += ["--enable-lora", f"--max-lora-rank={spec.lora.rank}"]
            flags += ["--max-loras-per-batch=2", "--lora-target-modules", *spec.lora.targets]
        tokens = spec.engine.cache_tokens
        if self._on_cpu and not tokens:
            tokens = max(2 * context, spec.engine.max_sequences * spec.model.longest)
        if tokens:
            flags.append(f"--max-total-tokens={tokens + SPARE_CACHE_TOKENS}")
        if tokens and spec.engine.sequence_bytes:
            # Otherwise a hybrid's recurrent states would take a share of all the free memory.
            flags.append(f"--max-mamba-cache-size={_STATE_SLOTS * spec.engine.max_sequences}")
        if tokens and not self._on_cpu:
            # Only an upper limit: it is a share of free memory, which changes as other roles load.
            flags.append("--mem-fraction-static=0.9")
        settings = {
            # Without it, SGLang finds its own address by way of a public one.
            "SGLANG_HOST_IP": LOOPBACK,
            # Its own store would listen on every interface.
            "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{spec.scratch}/sglang-store",
            "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN": "1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        }
        if images := self._images:
            flags += [
                f"--mm-process-config={json.dumps({'image': images.options})}",
                f"--image-processor-backend={'pil' if images.uses_pil else 'auto'}",
            ]
            settings |= hook_settings() | {
                "SGLANG_EXTERNAL_MM_PROCESSOR_PACKAGE": "tailrace_sglang"
            }
        if is_old and spec.model.trains_vision:
            settings["SGLANG_VLM_CACHE_SIZE_MB"] = "0"  # Its flush would keep encoded images.
        if self._on_cpu:
            flags += _CPU_FLAGS
            settings["SGLANG_USE_CPU_ENGINE"] = "1"
        return flags, settings

    async def _describe(self) -> tuple[str, int]:
        info = await self._client.get("/server_info")
        if info["dp_size"] > 1 or info["pp_size"] > 1:
            raise InputError(
                f"SGLang at {self._url} has data or pipeline parallelism, which its weight "
                "updates do not serve; run more engines instead"
            )
        if self._spec.model.trains_vision and not self._process and info["version"][0] == "0":
            raise InputError(
                f"engine.urls: train.vision needs SGLang 1.0, since {info['version']} keeps what "
                "an older vision tower made of an image"
            )
        return info["version"], info["tp_size"]

    async def _call(self, request: Request, call: str) -> AsyncGenerator[Piece, None]:
        sampling = request.sampling
        body: dict[str, Any] = {
            "rid": call,
            "input_ids": request.ids,
            "lora_path": self._adapter,
            "stream": True,
            "return_logprob": True,
            # Each overrides the model's generation config. No seed: SGLang 0.5 would ignore it.
            "sampling_params": {
                "max_new_tokens": request.max_new_tokens,
                "stop_token_ids": self._spec.model.stop_ids,
                "temperature": sampling.temperature,
                "top_p": sampling.top_p,
                "top_k": sampling.top_k or -1,
                "min_p": 0.0,
                "repetition_penalty": 1.0,
            },
        }
        if request.images and self._images:
            body |= {
                "image_data": await self._images.urls(request),
                "return_prompt_token_ids": True,
            }
            body["sampling_params"]["custom_params"] = {
                "tailrace_starts": [each.start for each in request.images],
                "tailrace_stops": [each.stop for each in request.images],
            }
        seen = 0
        async with contextlib.aclosing(self._client.events("/generate", body)) as events:
            async for event in events:
                meta = event["meta_info"]
                if (reason := meta["finish_reason"]) and reason.get("status_code"):
                    raise Refused(f"SGLang failed a request: {reason.get('message')}")
                # Events are cumulative or not, as the server was started; this count always is.
                count = meta.get("output_token_logprobs_length", seen) - seen
                if count > 0:
                    if request.images and not seen:
                        self._check_prompt(request, event.get("prompt_token_ids"))
                    seen += count
                    new = meta["output_token_logprobs"][-count:]
                    logprobs = [math.nan if each[0] is None else each[0] for each in new]
                    yield Piece([each[1] for each in new], logprobs)

    async def _abort(self, call: str | None) -> None:
        await self._client.post("/abort_request", rid=call or "", abort_all=call is None)

    async def _recover(self) -> None:
        for path in ("/end_weight_update", "/destroy_weights_update_group"):
            with contextlib.suppress(Refused):
                await self._client.post(path, group_name=SGLANG_GROUP)

    async def _join(self, source: BroadcastSource) -> None:
        await self._client.post(
            "/init_weights_update_group",
            master_address=source.host,
            master_port=source.port,
            rank_offset=source.rank,
            world_size=source.world_size,
            group_name=SGLANG_GROUP,
            backend=source.backend,
        )

    async def _pause(self) -> None:
        await self._client.post("/pause_generation", mode="abort")

    async def _erase(self) -> None:
        await self._client.post("/weights_checker", action="reset_tensors")

    async def _read(self, folder: str) -> None:
        await self._client.post("/update_weights_from_disk", model_path=folder, flush_cache=False)

    async def _receive(self, update: WeightUpdate) -> None:
        await self._client.post("/begin_weight_update")
        for names, shapes in announced_buckets(update.layout):
            await self._client.post(
                "/update_weights_from_distributed",
                names=names,
                shapes=shapes,
                dtypes=[update.layout.dtype] * len(names),
                group_name=SGLANG_GROUP,
                load_format="flattened_bucket",
                flush_cache=False,
            )
        await self._client.post("/end_weight_update")

    async def _flush_and_resume(self) -> None:
        # A call of its own, since an update would report a failed flush as a failed load.
        await self._client.post("/flush_cache?timeout=30")
        await self._client.post("/continue_generation", torch_empty_cache=False)
