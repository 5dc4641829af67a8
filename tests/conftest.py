import functools
import os

import pytest

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Before anything imports Triton.

from tailrace.models.devices import REHEARSAL
from tests.support.daemon import Daemon
from tests.support.gpu import ON_GPU
from tests.support.models import make_model
from tests.support.runs import Job

torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Without a GPU, a test that is meant for one takes the GPU's paths on the CPU."""
    os.environ.pop(REHEARSAL, None)
    if item.get_closest_marker("gpu") and not ON_GPU:
        os.environ[REHEARSAL] = "1"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """`tiny(architecture)` is the folder of a tiny random model. Do not change its files."""

    @functools.cache
    def folder(architecture="llama"):
        return make_model(tmp_path_factory.mktemp(architecture), architecture)

    return folder


@pytest.fixture
def new_job(tmp_path, tiny):
    jobs = []

    def make(model=None):
        jobs.append(Job(tmp_path / f"job{len(jobs)}", model or tiny()))
        return jobs[-1]

    yield make
    for job in jobs:
        job.close()


@pytest.fixture
def new_daemon(tmp_path):
    daemons = []

    def make(env=None):
        daemons.append(Daemon(tmp_path / f"daemon{len(daemons)}", env))
        return daemons[-1]

    yield make
    for daemon in daemons:
        daemon.close()


@pytest.fixture
def job(new_job):
    return new_job()
