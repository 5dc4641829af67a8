"""Seeing a run through to its end.

Without the trainer or the coordinator, or after a stall, a new shift starts every role again from
the last checkpoint. Any other role is replaced while the run goes on; that is the `Shift`'s work.
"""

from msgspec.structs import replace

from tailrace.cluster.launch.crew import Crew
from tailrace.cluster.rollback import roll_back
from tailrace.cluster.shift import Collapse, Course, Observer, Shift
from tailrace.core.checkpoint import checkpoints
from tailrace.core.errors import InputError, RunError, StopError, TailraceError
from tailrace.core.plan import Launch
from tailrace.core.rundir import RunDir


def supervise(
    crew: Crew, launch: Launch, signals: list[int], observer: Observer, again: str
) -> None:
    """Returns when the run is done, or a signal has stopped it.

    After a signal or a lasting fault the trainer writes a checkpoint if it can; then the fault is
    raised. A second Ctrl-C raises Interrupted at once. `again` says in words how to resume.
    """
    run_dir, course = RunDir(launch.run_dir), Course(launch.plan, signals)
    while True:
        try:
            return Shift(crew, launch, course, observer).run()
        except Collapse as collapse:
            (error,) = collapse.args
        if signals and not course.failure:
            remains = _with_remains(error, run_dir, course.version, again)
            raise StopError(f"the stop failed: {remains}")
        if failure := course.failure or course.judge("all", error):
            raise _with_remains(failure, run_dir, course.version, again)
        folder, restart = roll_back(run_dir, str(error), observer.warn)
        observer.restarted(restart)
        launch = replace(launch, checkpoint=folder and str(folder))


def _with_remains(
    failure: TailraceError, run_dir: RunDir, version: int, again: str
) -> TailraceError:
    if not checkpoints(run_dir) or (isinstance(failure, InputError) and not version):
        return failure
    # Whatever the cause, it was no longer the start that failed.
    saved = run_dir.export(version)
    weights = f"the weights so far are in {saved}, and " if version and saved.exists() else ""
    return RunError(f"{failure}; {weights}{again} resumes from the last checkpoint")
