import os
import subprocess
import sys
import time

import pytest
import torch

from tailrace.models.devices import Reading, Threads, threads_for


@pytest.mark.parametrize(
    ("cores", "most", "threads"),
    [(2, 2, 2), (1.2, 2, 1), (0, 2, 1), (64, 16, 16), (11.7, 16, 12), (3, 16, 8), (0, 3, 2)],
)
def test_threads_follow_the_available_cores_down_to_a_fair_share(cores, most, threads):
    assert threads_for(Reading(10, 500), Reading(14, 500 + 4 * cores), most) == threads


@pytest.mark.timeout(60)
def test_a_process_whose_core_is_taken_gives_up_threads():
    cores, before = os.sched_getaffinity(0), torch.get_num_threads()
    os.sched_setaffinity(0, {min(cores)})
    try:
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as rival:
            try:
                threads = Threads(4)
                assert torch.get_num_threads() == 4
                while torch.get_num_threads() == 4:
                    time.sleep(0.05)
                    threads.fit()
                assert torch.get_num_threads() == 2
            finally:
                rival.kill()
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(before)
