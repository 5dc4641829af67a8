"""`tailrace serve`, and the commands that talk to the daemon."""

import os
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Annotated

import msgspec
import typer

import tailrace
from tailrace.core.errors import InputError, RunError, counted, printable, shorten
from tailrace.core.plan import LOOPBACK
from tailrace.core.rundir import RunDir
from tailrace.daemon.home import DEFAULT_PORT
from tailrace.monitoring.formatting import duration, problem_counts
from tailrace.monitoring.progress import stored_overview
from tailrace.monitoring.terminal import print_lines
from tailrace.web.records import Job, job_of, link

app = typer.Typer()
command = partial(app.command, rich_help_panel="With the daemon")
RecipeArgument = Annotated[
    str, typer.Argument(metavar="RECIPE", help='A TOML or YAML file, or "demo".')
]
OverridesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Changes to it, such as train.steps=20."),
]
JobArgument = Annotated[int, typer.Argument(metavar="JOB", min=0, max=2**62, help="A job's id.")]
TargetArgument = Annotated[
    str, typer.Argument(metavar="JOB", help="A job's id, or a run directory.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
EnvOption = Annotated[
    list[str] | None,
    typer.Option(
        "--env",
        "-e",
        metavar="NAME[=VALUE]",
        help="A variable for the job. For a secret, export it and give only its name.",
    ),
]


def table_lines(jobs: list[Job]) -> list[str]:
    if not jobs:
        return ["No jobs; `tailrace submit RECIPE` adds one."]
    rows = [("ID", "NAME", "STATE", "STEP", "REWARD", "TIME", "")]
    for job in jobs:
        step = job.run and job.run.last_step
        reward = f"{step.reward_mean:.3f}" if step and job.run and job.run.has_reward else ""
        note = "" if job.state in ("done", "cancelled") else shorten(job.summary, 60)
        if job.warnings and job.state != "failed":
            note = f"warning: {'; '.join(dict.fromkeys(e.title.lower() for e in job.warnings))}"
        rows.append(
            (str(job.id), shorten(job.name, 24), job.state, _steps(job), reward, _time(job), note)
        )
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def status_lines(job: Job, title: str) -> list[str]:
    rows, run = {}, job.run
    if run:
        rows["step"] = f"{_steps(job)} in {_time(job)}"
    if run and (step := run.last_step):
        filtered = step.reward_mean_unfiltered != step.reward_mean
        before = f" ({step.reward_mean_unfiltered:.3f} before filtering)" * filtered
        rows["reward"] = f"{step.reward_mean:.3f}{before}" * run.has_reward
        rows["teacher KL"] = "" if step.teacher_kl is None else f"{step.teacher_kl:.3f}"
        rows["token age"] = (
            f"mean {step.staleness_mean:.1f}, max {step.staleness_max}, bound {run.bound}"
        )
        evals = run.evals.items() if run.has_reward else ()
        rows["eval"] = ", ".join(f"{n} {r:.3f}" for n, r in evals if r is not None)
    if run and not run.has_ended:
        rows["tokens/s"] = f"{run.generated_per_s:,.0f} generated, {run.trained_per_s:,.0f} trained"
        rows["engines"] = str(run.engines)
        rows |= {"scoring" if name == "reward" else name: text for name, text in run.stages.items()}
    if run:
        rows["groups"] = ", ".join(
            f"{count} {state}" for state, count in run.groups.items() if count
        )
        restarts = ", ".join(f"{count} {role}" for role, count in run.restarts.items())
        rows["trouble"] = "; ".join(
            problem_counts(run.counters) + [f"restarts: {restarts}"] * bool(restarts)
        )
    rows["output"] = job.run_dir
    details = [f"  {name:<11}{text}" for name, text in rows.items() if text]
    return [
        f"{title}: {job.state}",
        job.summary,
        *details,
        *(f"warning: {e}" for e in job.warnings),
    ]


def _steps(job: Job) -> str:
    return f"{job.run.version}/{job.run.steps}" if job.run else ""


def _time(job: Job) -> str:
    if job.run and (job.has_ended or job.state == "queued" or not job.run.has_ended):
        return duration(job.run.elapsed_s)
    if job.started_at is None or job.state == "queued":
        return ""
    # It is starting, perhaps again.
    earlier_s = job.run.elapsed_s if job.run else 0
    return duration(earlier_s + max(0, (job.ended_at or time.time()) - job.started_at))


@command()
def serve(
    port: Annotated[
        int, typer.Option(min=0, max=65_535, help="0 takes any free one.")
    ] = DEFAULT_PORT,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = LOOPBACK,
    cpus: Annotated[int | None, typer.Option(min=1, help="CPUs for jobs; default: all.")] = None,
    max_upload_mib: Annotated[int, typer.Option(min=1, help="Limit on one upload.")] = 2048,
) -> None:
    """Run the daemon: a queue of jobs, the HTTP API, the dashboard and /metrics."""
    from tailrace.daemon.server import serve

    serve(host, port, cpus, max_upload_mib << 20)


@command()
def submit(
    recipe: RecipeArgument,
    overrides: OverridesArgument = None,
    name: Annotated[str | None, typer.Option(help="By default, the recipe's.")] = None,
    env: EnvOption = None,
    include: Annotated[
        list[Path] | None, typer.Option(help="A file or folder to send too.")
    ] = None,
    upload: Annotated[bool, typer.Option(help="Send the recipe's folder and the data.")] = True,
    as_json: JsonOption = False,
) -> None:
    """Check a recipe and queue it, with its code and data."""
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_: print(
            printable(f"warning: {text}"), file=sys.stderr
        )
        variables = dict(map(_variable, env or []))
        job = tailrace.Client().submit(
            recipe, overrides or (), name=name, env=variables, upload=upload, include=include or ()
        )
    show(job, as_json, [f"Job {job.id} is queued; `tailrace logs {job.id} --follow` shows it."])


@command()
def jobs(
    limit: Annotated[int, typer.Option(min=0, max=10_000, help="Ended jobs to show.")] = 50,
    as_json: JsonOption = False,
) -> None:
    """List the jobs, newest first."""
    found = tailrace.Client().jobs(limit)
    show(found, as_json, table_lines(found))


@command()
def status(job: TargetArgument, as_json: JsonOption = False) -> None:
    """Show the progress of a job or a run, its bottleneck, and the remedy."""
    target = parse_target(job)
    found = tailrace.Client().status(target) if isinstance(target, int) else _run_as_job(target)
    title = f"Job {found.id} ({found.name})" if isinstance(target, int) else found.name
    show(found, as_json, status_lines(found, title))


@command()
def logs(
    job: JobArgument,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    role: Annotated[str | None, typer.Option(help="Such as trainer-0 or rollout-1.")] = None,
    as_json: JsonOption = False,
) -> None:
    """Print a job's output, or a role's."""
    for text in tailrace.Client().logs(job, role, follow):
        if as_json:
            print(msgspec.json.encode({"text": text}).decode(), flush=True)
        else:
            print("\n".join(map(printable, text.expandtabs().split("\n"))), end="", flush=True)


@command()
def wait(job: JobArgument, as_json: JsonOption = False) -> None:
    """Wait until a job ends. The exit status is 0 only if it is done."""
    client = tailrace.Client()
    client.status(job)  # Fails at once if there is no daemon, whereas `wait` would retry.
    found = client.wait(job)
    show(found, as_json, [f"Job {job}: {found.state}."])
    if found.state != "done":
        raise (InputError if found.exit_status == 2 else RunError)(found.summary)


@command()
def cancel(job: JobArgument, as_json: JsonOption = False) -> None:
    """Stop a job with a checkpoint. A second time kills it."""
    found = tailrace.Client().cancel(job)
    show(found, as_json, [f"Job {job}: {found.summary}"])


@command()
def resume(job: JobArgument, env: EnvOption = None, as_json: JsonOption = False) -> None:
    """Queue a cancelled or failed job again. It continues from its last checkpoint."""
    found = tailrace.Client().resume(job, dict(map(_variable, env or [])))
    show(found, as_json, [f"Job {job}: {found.summary}"])


@command()
def scale(
    job: TargetArgument,
    engines: Annotated[int, typer.Argument(min=1, max=1024)],
    as_json: JsonOption = False,
) -> None:
    """Set the number of engines of a job or a run that is under way."""
    from tailrace.cluster import scaling

    if isinstance(target := parse_target(job), int):
        found = tailrace.Client().scale(target, engines)
    else:
        found = _run_as_job(target)
        scaling.scale(target, engines)
    show(found, as_json, [f"Going to {counted(engines, 'engine')}."])


@command()
def download(
    job: JobArgument,
    folder: Annotated[Path | None, typer.Argument(help="By default, job-JOB.")] = None,
    everything: Annotated[bool, typer.Option("--all", help="Checkpoints and exports too.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Copy a job's weights, metrics, samples and logs."""
    folder = folder or Path(f"job-{job}")
    paths = tailrace.Client().download(job, folder, everything)
    lines = [f"{len(paths)} files are in {folder}."]
    if not everything and not any(path.suffix == ".safetensors" for path in paths):
        lines.append("The job has exported no weights; --all adds its checkpoints.")
    show(list(map(str, paths)), as_json, lines)


@command()
def remove(job: JobArgument, as_json: JsonOption = False) -> None:
    """Delete a job that has ended, with its files. A run.dir that it named stays."""
    tailrace.Client().remove(job)
    show({"id": job}, as_json, [f"Job {job} is removed."])


@command()
def dashboard() -> None:
    """Print a link to the daemon's dashboard. The link contains the token."""
    client = tailrace.Client()
    client.jobs(0)
    print_lines([link(client.url, client.token)])


def show(value: object, as_json: bool, lines: list[str]) -> None:
    if as_json:
        print(msgspec.json.format(msgspec.json.encode(value)).decode())
    else:
        print_lines(lines)


def parse_target(text: str) -> int | RunDir:
    """A job's id, or else a run directory."""
    is_id = text.isascii() and text.isdigit() and len(text) < 19
    return int(text) if is_id else RunDir(Path(text).expanduser().absolute())


def _run_as_job(run_dir: RunDir) -> Job:
    if not (run_dir.status.exists() or run_dir.description.exists()):
        raise InputError(
            f"{run_dir.path} is not a run directory; `tailrace jobs` lists the jobs' ids"
        )
    return job_of(run_dir, stored_overview(run_dir)).examined()


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals and name not in os.environ:
        raise InputError(f"--env {name}: it is not set here; export it")
    return name, value if equals else os.environ[name]
