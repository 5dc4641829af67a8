"""An allocator's error, reworded to name the size that was asked for and the keys to change."""

import re

from tailrace.core.errors import RunError

_ASKED = re.compile(
    r"out of memory\. Tried to allocate (?P<size>[\d.]+ \w+)"
    r"|can't allocate memory: you tried to allocate (?P<bytes>\d+) bytes"
)
_UNSIZED = re.compile(r"CUDA error: out of memory|CUBLAS_STATUS_ALLOC_FAILED")
_SMALLER_PLAN = "cluster.gpu_memory_gb, to plan for less of the GPU"
_REMEDIES = {
    "trainer": (
        "lower train.micro_batch_tokens, or set train.activation_checkpointing=true, lora.rank or "
        "train.offload_optimizer=true, or raise train.ranks"
    ),
    "reference": "lower train.micro_batch_tokens, or set train.offload_reference=true",
    "engine": "lower engine.cache_tokens or engine.max_sequences",
    "sender": 'set weights.transport="file"',
}


def out_of_memory(text: str, role: str) -> str | None:
    """The cause and the remedy, if `text` tells of an allocation that failed in this role."""
    asked = _ASKED.search(text)
    if not asked and not _UNSIZED.search(text):
        return None
    on_gpu = not (asked and asked["bytes"])
    size = asked and (asked["size"] or f"{int(asked['bytes']) / 2**30:,.2f} GiB")
    cause = f"ran out of {'GPU ' * on_gpu}memory{f' asking for {size}' if size else ''}"
    if remedy := _REMEDIES.get(role):
        return f"{cause}; {remedy}" + f"; or lower {_SMALLER_PLAN}" * on_gpu
    return f"{cause}; lower {_SMALLER_PLAN}" if on_gpu else cause


def explained(error: Exception, role: str) -> Exception:
    """The error to report in place of one that has ended this role."""
    cause = out_of_memory(str(error), role)
    return RunError(f"the {role} {cause}") if cause else error
