import signal

import pytest

from tailrace.core.checkpoint import checkpoints, read_snapshot
from tailrace.core.rundir import RunDir
from tests.support.chaos import Chaos

pytestmark = [pytest.mark.recovery, pytest.mark.timeout(600)]


def test_every_row_is_trained_once_whatever_is_killed_and_when(job):
    job.deadline_s = 400
    chaos = Chaos(job, 300)
    job.wait_for_step(8)
    chaos.strike("rollout")
    chaos.strike("engine", during="broadcast")
    assert "all" not in {line["role"] for line in job.lines("restarts")}, "training went on"
    chaos.strike("trainer", during="checkpoint")
    chaos.strike("sender", during="broadcast")
    chaos.strike("coordinator")
    chaos.strike("engine", signal.SIGSTOP)
    chaos.strike("command")
    chaos.preempt(during="broadcast")
    assert chaos.verify().tokens["rolled back"] > 0
    causes = "\n".join(line["cause"] for line in job.lines("restarts"))
    for cause in ("rollout 0 was killed", "trainer 0 was killed", "was frozen", "run again"):
        assert cause in causes


@pytest.mark.slow
def test_open_files_and_checkpoints_do_not_pile_up_over_steps_with_drops_and_errors(job):
    job.deadline_s, counts = 400, []
    job.start("train.steps=100000", "reward.fn=reward.py:raises_on_one_row", "checkpoint.every=10")
    for step in (100, 500):
        job.wait_for_step(step)
        counts.append({each.pid: each.num_fds() for each in job.processes()})
    job.process.terminate()
    job.finish(status=143)
    assert counts[1] == pytest.approx(counts[0], abs=4)
    assert len(list((job.dir / "checkpoints").iterdir())) == 2
    assert len(read_snapshot(checkpoints(RunDir(job.dir))[0]).flights) <= 2 * 4
