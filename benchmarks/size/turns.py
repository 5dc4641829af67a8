"""Episodes of 200 turns against episodes of 50, with a tiny model. See docs/benchmarks.md."""

import json
import tempfile
from pathlib import Path
from statistics import median

from benchmarks.report import parser_of, report
from tests.support.models import make_model
from tests.support.runs import Job
from tests.support.scripted_engine import install

SHORT, LONG, GROUP_SIZE = 50, 200, 2
AGENT = """
import time

async def talk(episode):
    messages, began = episode.messages, time.monotonic()
    for _ in range(episode.row["turns"]):
        reply = await episode.generate(messages)
        messages += [reply.message, {"role": "user", "content": "a b c d"}]
    with open("times.jsonl", "a") as times:
        print([episode.row["turns"], time.monotonic() - began], file=times)
    return 0.0
"""


def episode_times(folder, groups, engine):
    """The turns and seconds of each episode. At bound 0 one group runs at a time."""
    job = Job(folder, make_model(folder / "model", max_position_embeddings=4096))
    lengths = [SHORT, *[SHORT, LONG] * groups]
    rows = (json.dumps({"prompt": "a", "turns": each}) for each in lengths)
    (folder / "rows.jsonl").write_text("\n".join(rows))
    (folder / "agent.py").write_text(AGENT)
    try:
        job.run(
            f"agent={{fn='agent.py:talk', max_turns={LONG}}}",
            f"rollout={{group_size={GROUP_SIZE}, max_new_tokens=2}}",
            f"train={{groups_per_step=1, steps={len(lengths)}}}",
            "staleness.bound=0",
            "data.shuffle=false",
            f"engine.kind='{engine}'",
            env=install(folder),
        )
    finally:
        job.close()
    times = list(map(json.loads, (folder / "times.jsonl").read_text().splitlines()))
    assert len(times) == GROUP_SIZE * len(lengths), job.err
    return times[GROUP_SIZE:]  # The first group warms up.


def main():
    parser = parser_of(__doc__)
    parser.add_argument("--groups", type=int, default=5, help="of each length")
    parser.add_argument("--engine", choices=["builtin", "scripted"], default="builtin")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        times = episode_times(Path(folder), options.groups, options.engine)
    seconds = {n: median(s for turns, s in times if turns == n) for n in (SHORT, LONG)}
    named = {f"{turns} turns": round(each, 3) for turns, each in seconds.items()}
    ratio = round(seconds[LONG] / seconds[SHORT], 2)
    result = {"ratio": ratio, "engine": options.engine, "seconds": named}
    report(result, options.plot, {"seconds an episode": named})


if __name__ == "__main__":
    main()
