"""The planner against real processes that its cost model paces. See docs/benchmarks.md."""

import json
import multiprocessing.connection
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from benchmarks.report import parser_of, report
from benchmarks.schedule import paced_roles
from tailrace.core.plan import Launch, RunPlan
from tailrace.core.rundir import FORMAT, RunDir, read_lines, write_json
from tailrace.dataflow.service import run_coordinator
from tailrace.simulator.fitting import fit
from tailrace.simulator.scenario import Lengths, Scenario
from tailrace.simulator.simulation import Layout, simulate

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
        train__ranks=layout.ranks,
        rollout__group_size=scenario.group_size,
        engine__max_sequences=scenario.max_sequences,
        staleness__bound=layout.bound,
        staleness__straggler=scenario.straggler,
        checkpoint__every=0,
    )
    engines, cap = plan.engines * layout.engines, scenario.max_new_tokens
    return msgspec.structs.replace(plan, engines=engines, max_new_tokens=cap)


def run(folder, model, scenario, layout):
    """Leaves a run directory in `folder`, and returns the lines of its `metrics.jsonl`."""
    run_dir, plan = RunDir(folder), plan_of(model, scenario, layout)
    folder.mkdir()
    write_json(run_dir.description, {"format": FORMAT, "plan": plan})
    # A socket's path must be short.
    with tempfile.TemporaryDirectory() as scratch:
        launch = Launch(RunPlan.of(plan), f"ipc://{scratch}/bus", scratch, str(folder), time.time())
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
    steps = [json.loads(line) for line in read_lines(run_dir.metrics)]
    if len(steps) != scenario.steps:
        raise SystemExit(f"the run ended after {len(steps)} of {scenario.steps} steps")
    return steps


def measure(folder, model, layout, rule):
    steps = run(folder, model, replace(JOB, straggler=rule), layout)
    return sum(each["trained_tokens"] for each in steps) / sum(each["step_s"] for each in steps)


def predict(scenario, layout, rule):
    job = replace(scenario, steps=JOB.steps, straggler=rule)
    return simulate(job, layout, Lengths(job, FORECAST_SEED)).tokens_per_s


def worst(ratios):
    return max(ratios, key=lambda each: abs(each - 1))


def main():
    from tests.support.models import make_model

    parser = parser_of(__doc__)
    parser.add_argument("--runs", type=Path, help="keep the run directories in this new folder")
    arguments, rows = parser.parse_args(), {}
    with tempfile.TemporaryDirectory() as scratch:
        model, runs = make_model(Path(scratch)), arguments.runs or Path(scratch, "runs")
        runs.mkdir()
        speeds = [measure(runs / str(n), model, *case) for n, case in enumerate(CASES)]
        fits = [fit(runs / str(n)).scenario for n in range(len(CASES))]
    print(f"{'tokens/s':30}measured  predicted  ratio  from the fit of each run")
    for (layout, rule), measured in zip(CASES, speeds, strict=True):
        name = f"{layout.ranks} + {layout.engines} GPUs, bound {layout.bound}, {rule}"
        predicted, *fitted = (predict(each, layout, rule) for each in (JOB, *fits))
        rows[name] = {
            "measured": round(measured),
            "predicted": round(predicted),
            "ratio": round(predicted / measured, 3),
            "fitted_ratios": [round(each / measured, 3) for each in fitted],
        }
        print("{:30}{:8,}{:11,}{:7.3f}  {}".format(name, *rows[name].values()))
    ratios = {name: each["ratio"] for name, each in rows.items()}
    fitted_ratio = worst(ratio for each in rows.values() for ratio in each["fitted_ratios"])
    result = {"ratio": worst(ratios.values()), "fitted_ratio": fitted_ratio, "runs": rows}
    report(result, arguments.plot, {"Predicted over measured tokens/s": ratios})


if __name__ == "__main__":
    main()
