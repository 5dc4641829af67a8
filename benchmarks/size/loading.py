"""The memory of each trainer rank while it starts on a mixture of experts of about 1B parameters.

The model is Qwen3-30B-A3B made narrower: its 48 layers of 128 experts, in bf16 files with tensors
for each expert. A rank's share is its part of the parameters in fp32, as it holds them. The ranks
are real processes with the launcher's environment, and meet over gloo.

Each figure is a peak, less what the process held before it began to load (`interpreter_mib`), over
the share. `ratio` is from the kernel's own peak of all resident pages, so it misses no moment and
is an upper bound of the private ones. It covers the whole start of a `Network`, with the passes
that compare it with `transformers`, for which FSDP gathers a few layers at a time. `loading_ratio`
ends before those passes. `anonymous_ratio` leaves out mapped files, and is sampled.
"""

import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from safetensors.torch import save_file

from benchmarks.memory.shapes import config_of
from benchmarks.report import parser_of, report
from tailrace.cluster.launch.spawn import ENVIRONMENT
from tailrace.engines.conformance.bench import END, make_tokenizer
from tailrace.models.adapter import adapter_for
from tailrace.models.decoder import Decoder
from tailrace.training.network import Network
from tailrace.training.parallel.mesh import Mesh
from tests.support.plans import plan_for

TIMEOUT_S = 1200
MIB = 1 << 20


def write_model(folder, layers, vocabulary):
    """Fewer layers have wider experts, so that the size stays. Returns the parameters' count."""
    shape = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 1, "head_dim": 64}
    shape |= {"num_hidden_layers": layers, "moe_intermediate_size": 104 * 48 // layers}
    config = config_of("Qwen3-30B-A3B", **shape, vocab_size=vocabulary, eos_token_id=END)
    config.save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    skeleton, files = adapter_for(config).skeleton, {}
    for name, each in skeleton.state_dict().items():
        files.setdefault(f"model-{layer_of(name) // 12}.safetensors", {})[name] = each
    index = {}
    for file, own in files.items():
        tensors = {n: t for name, each in own.items() for n, t in as_published(name, each.shape)}
        save_file(tensors, folder / file, {"format": "pt"})
        index |= dict.fromkeys(tensors, file)
    content = json.dumps({"metadata": {}, "weight_map": index})
    (folder / "model.safetensors.index.json").write_text(content)
    return skeleton.num_parameters()


def layer_of(name):
    return int(name.split(".")[2]) if ".layers." in name else 0


def as_published(name, shape):
    values = torch.ones(shape) if "norm" in name else torch.rand(shape).sub_(0.5).mul_(0.07)
    stem, _, last = name.rpartition(".")
    if not stem.endswith("experts"):
        yield name, values.bfloat16()
        return
    parts = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
    for number, expert in enumerate(values):
        for part, each in zip(parts, expert.chunk(len(parts)), strict=True):
            yield f"{stem}.{number}.{part}.weight", each.bfloat16()


def status(field, pid="self"):
    """In bytes, and 0 for a process that has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((int(each.split()[1]) << 10 for each in lines if each.startswith(field)), 0)


def start_rank(plan, rank, folder):
    torch.set_num_threads(1)
    train = plan.recipe.train
    mesh = Mesh(torch.device("cpu"), rank, train.ranks)
    mesh.init(str(folder / "store"), train.ranks, train.timeout_s)
    verify = Decoder.verify

    def note_and_verify(*arguments):
        found["loading"] = status("VmHWM") - found["resident"]
        verify(*arguments)

    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    found = {"resident": status("VmRSS"), "anonymous": status("RssAnon")}
    with patch.object(Decoder, "verify", note_and_verify):
        Network(plan, mesh)
    found["whole"] = status("VmHWM") - found["resident"]
    (folder / f"rank-{rank}").write_text(json.dumps(found))
    mesh.all_reduce([0])
    os._exit(0)


def measure(plan, folder):
    os.environ.update(ENVIRONMENT | os.environ)
    context, count = multiprocessing.get_context("spawn"), plan.recipe.train.ranks
    ranks = [context.Process(target=start_rank, args=(plan, n, folder)) for n in range(count)]
    peaks, deadline = dict.fromkeys(ranks, 0), time.monotonic() + TIMEOUT_S
    try:
        for each in ranks:
            each.start()
        while alive := [each for each in ranks if each.is_alive()]:
            if (
                any(each.exitcode for each in ranks if each not in alive)
                or time.monotonic() > deadline
            ):
                raise SystemExit("a rank failed, or took too long")
            if psutil.virtual_memory().available < 2048 * MIB:
                raise SystemExit("the machine is running out of memory")
            peaks |= {each: max(peaks[each], status("RssAnon", each.pid)) for each in alive}
            time.sleep(0.02)
    finally:
        for each in ranks:
            each.kill()
    found = [json.loads((folder / f"rank-{n}").read_text()) for n in range(count)]
    return [
        own | {"sampled": peaks[each] - own["anonymous"]}
        for own, each in zip(found, ranks, strict=True)
    ]


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--layers", type=int, default=48)
    parser.add_argument("--vocabulary", type=int, default=16_384)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as passing:
        folder = Path(passing)
        parameters = write_model(folder, options.layers, options.vocabulary)
        found = measure(plan_for(folder, train__ranks=options.ranks), folder)
    share, most = 4 * parameters / options.ranks, {n: max(e[n] for e in found) for n in found[0]}
    ratios = {"ratio": "whole", "loading_ratio": "loading", "anonymous_ratio": "sampled"}
    ratios = {name: round(most[key] / share, 3) for name, key in ratios.items()}
    sizes = {"share_mib": round(share / MIB), "interpreter_mib": round(most["anonymous"] / MIB)}
    result = ratios | sizes | {"parameters": parameters, "ranks": options.ranks}
    report(result, options.plot, {"A rank's peak, in shares": ratios})


if __name__ == "__main__":
    main()
