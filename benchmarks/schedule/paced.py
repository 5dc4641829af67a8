"""The planner's forecasts against real processes, paced by its cost model. See docs/benchmarks.md."""

import json
import multiprocessing.connection
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks.report import parser_of, report
from benchmarks.schedule import paced_roles
from tailrace.cluster.simulator.scenario import Lengths, Scenario
from tailrace.cluster.simulator.simulation import Layout, simulate
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir, read_lines
from tailrace.dataflow.service import run_coordinator

JOB = Scenario(
    groups_per_step=16,
    group_size=4,
    steps=16,
    median_tokens=40,
    max_new_tokens=256,
    decode_ms=3,
    sequence_ms=0.15,
    max_sequences=16,
    train_tokens_per_s=3000,
    publish_s=0.01,
    update_s=0.1,
    pause_share=0.5,
)
CASES = [
    (Layout(ranks=3, engines=5, bound=0), "wait"),
    (Layout(ranks=2, engines=6, bound=1), "wait"),
    (Layout(ranks=1, engines=7, bound=2), "wait"),
    (Layout(ranks=6, engines=2, bound=2), "wait"),
    (Layout(ranks=3, engines=5, bound=4), "wait"),
    (Layout(ranks=3, engines=5, bound=1), "mask"),
]
FORECAST_SEED, RUN_SEED = 0, 1
DEADLINE_S = 120


def plan_of(model, scenario, layout):
    # It loads torch, which the roles' processes have no use for.
    from tests.support.plans import plan_for

    plan = plan_for(
        model,
        train__steps=scenario.steps,
        train__groups_per_step=scenario.groups_per_step,
        rollout__group_size=scenario.group_size,
        staleness__bound=layout.bound,
        staleness__straggler=scenario.straggler,
        checkpoint__every=0,
    )
    return msgspec.structs.replace(plan, engines=plan.engines * layout.engines)


def measure(plan, scenario, layout):
    """Trained tokens a second, from the coordinator's own `metrics.jsonl`."""
    with tempfile.TemporaryDirectory() as folder:
        launch = Launch(plan, f"ipc://{folder}/bus", folder, folder, time.time())
        roles = [
            (paced_roles.run_trainer, scenario, layout.ranks),
            (run_coordinator, 0),
            (paced_roles.run_sender, scenario),
            *((paced_roles.run_worker, n, scenario, RUN_SEED) for n in range(layout.engines)),
        ]
        spawn = multiprocessing.get_context("spawn").Process
        processes = [spawn(target=role, args=(launch, *rest), daemon=True) for role, *rest in roles]
        try:
            for process in processes:
                process.start()
            multiprocessing.connection.wait([each.sentinel for each in processes], DEADLINE_S)
        finally:
            for process in filter(lambda each: each.pid, processes):
                process.kill()
                process.join()
        steps = [json.loads(line) for line in read_lines(RunDir(folder).metrics)]
    if len(steps) != scenario.steps:
        raise SystemExit(f"the run ended after {len(steps)} of {scenario.steps} steps")
    return sum(each["trained_tokens"] for each in steps) / sum(each["step_s"] for each in steps)


def main():
    from tests.support.models import make_model

    arguments, rows = parser_of(__doc__).parse_args(), {}
    print(f"{'':38}measured  predicted  ratio  with the run's own lengths")
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder))
        for layout, rule in CASES:
            job = replace(JOB, straggler=rule)
            measured = measure(plan_of(model, job, layout), job, layout)
            predicted, informed = (
                simulate(job, layout, Lengths(job, seed)).tokens_per_s
                for seed in (FORECAST_SEED, RUN_SEED)
            )
            name = f"{layout.ranks} + {layout.engines} GPUs, bound {layout.bound}, {rule}"
            rows[name] = {
                "measured": round(measured),
                "predicted": round(predicted),
                "ratio": round(predicted / measured, 3),
                "ratio_with_same_lengths": round(informed / measured, 3),
            }
            print("{:38}{:8,}{:11,}{:7.3f}{:7.3f}".format(name, *rows[name].values()), flush=True)
    ratios = {name: each["ratio"] for name, each in rows.items()}
    worst = max(ratios.values(), key=lambda each: abs(each - 1))
    panels = {"Predicted over measured tokens/s": ratios}
    report({"ratio": worst, "runs": rows}, arguments.plot, panels)


if __name__ == "__main__":
    main()
