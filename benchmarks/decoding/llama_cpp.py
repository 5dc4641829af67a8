"""Decoding in the built-in engine and in llama.cpp: the same model, precision and threads.

Each sequence has a prompt of its own, and the time is that of the passes after the first token.
Ours includes sampling and the messages to the worker; llama.cpp's benchmark has neither. Nothing is
drafted. The last line of output is one JSON object.
"""

import asyncio
import json
import os
import random
import subprocess
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import gguf
from msgspec.structs import replace

from benchmarks import parts
from benchmarks.commands import apart, as_a_role
from benchmarks.report import parser_of, report
from tailrace.core.records import Sampling
from tailrace.engines.protocol import Request
from tailrace.models.hub import find_weights

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SEQUENCES, PROMPT_TOKENS, NEW_TOKENS = (1, 8, 32), 64, 64


def write_gguf(plan, path):
    """The model in fp32, without its tokenizer, which the benchmark does not use."""
    model = parts.load_model(plan)
    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, tensor in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:
            # llama.cpp turns neighbours in a head together, and transformers its two halves.
            tensor = (
                tensor.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, [".weight"]), tensor.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_cpp(program, model, threads, flash):
    """Tokens a second, by the number of sequences."""
    options = {
        "-m": model,
        "-t": threads,
        "-c": 2 * max(SEQUENCES) * (PROMPT_TOKENS + NEW_TOKENS),
        "-ctk": "f32",
        "-ctv": "f32",
        "-fa": flash,
        "-npp": PROMPT_TOKENS,
        "-ntg": NEW_TOKENS,
        "-npl": ",".join(map(str, SEQUENCES)),
        "--output-format": "jsonl",
    }
    command = [program, *(str(each) for pair in options.items() for each in pair)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    lines = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    print(
        f"llama.cpp, -fa {flash}: {(rates := {e['pl']: e['speed_tg'] for e in lines})}", flush=True
    )
    return rates


def builtin_engine(plan):
    rng = random.Random(0)

    async def rate(engine, sequences):
        async def times_of_tokens(seed):
            ids = [rng.randrange(plan.model.vocabulary) for _ in range(PROMPT_TOKENS)]
            chunks = engine.generate(Request(ids, 1 + NEW_TOKENS, Sampling(), seed))
            return [time.monotonic() async for chunk in chunks for _ in chunk.tokens]

        firsts, *_, lasts = zip(
            *await asyncio.gather(*map(times_of_tokens, range(sequences))), strict=True
        )
        return round(sequences * NEW_TOKENS / (max(lasts) - min(firsts)), 1)

    async def run():
        async with parts.running_engine(plan) as engine:
            return {each: await rate(engine, each) for each in SEQUENCES}

    return asyncio.run(run())


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--program", required=True, help="llama.cpp's llama-batched-bench")
    parser.add_argument("--rounds", type=int, default=3, help="runs of each side, taken in turn")
    args = parser.parse_args()
    threads = len(os.sched_getaffinity(0))
    plan = parts.plan_of(
        {
            "model": {"name": str(find_weights(MODEL)), "device": "cpu"},
            "data": {"train": "arithmetic"},
            "reward": {"fn": "exact"},
            "engine": {"speculate": False},
            "cluster": {"threads": threads},
        }
    )
    plan = replace(plan, model=replace(plan.model, stop_ids=()))
    rounds = {"ours": [], "on": [], "off": []}
    with tempfile.TemporaryDirectory() as folder:
        write_gguf(plan, model := Path(folder, "model.gguf"))
        for _ in range(args.rounds):
            with as_a_role():
                rounds["ours"].append(apart(builtin_engine, plan))
            for flash in ("on", "off"):
                rounds[flash].append(llama_cpp(args.program, model, threads, flash))
        with as_a_role(), patch.dict(os.environ, PATH="", XDG_CACHE_HOME=folder):
            without_gcc = apart(builtin_engine, plan)
    ours, on, off = ({n: median(e[n] for e in each) for n in SEQUENCES} for each in rounds.values())
    theirs = {n: round(max(on[n], off[n]), 1) for n in SEQUENCES}
    ratios = {n: round(ours[n] / theirs[n], 2) for n in SEQUENCES}
    panels = {
        f"Tokens a second, {n} at once": {"llama.cpp": theirs[n], "Tailrace": ours[n]}
        for n in SEQUENCES
    }
    result = {"ratios": ratios, "tailrace": ours, "llama_cpp": theirs, "without_gcc": without_gcc}
    report({"ratio": min(ratios.values())} | result, args.plot, panels)


if __name__ == "__main__":
    main()
