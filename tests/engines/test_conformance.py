from typing import ClassVar

import pytest

from tailrace.core.errors import InputError
from tailrace.engines.conformance.suite import Conformance
from tailrace.engines.servers.sglang import SGLangEngine
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.servers import PYTHONS


def test_a_servers_version_is_judged_by_its_release_number():
    for version in ("0.5.23", "0.5.23rc1", "0.5.100", "1.0.1+cpu", "1.0.2.dev3+g1f2e"):
        SGLangEngine._check_version(version, "python")
    for version in ("0.5.9", "0.5.22.post1", "1.1", "1.1.0rc1", "dev"):
        with pytest.raises(InputError, match=r'not supported; install "sglang>=0.5.23,<1.1"'):
            SGLangEngine._check_version(version, "python")


class TestBuiltin(Conformance):
    kind = "builtin"


@pytest.mark.gpu
class TestBuiltinOnCuda(Conformance):
    kind, device = "builtin", DEVICE
    updates = 200 if ON_GPU else 20


class TestBuiltinUnderGraphs(TestBuiltinOnCuda):
    settings: ClassVar = {"cuda_graphs": True}


@pytest.mark.servers
class Server(Conformance):
    @pytest.mark.slow  # It starts another server.
    def test_it_recomputes_and_sleeps_with_an_adapter_if_it_can(self):
        super().test_it_recomputes_and_sleeps_with_an_adapter_if_it_can()


class TestSGLang(Server):
    kind = "sglang"
    settings: ClassVar = {"python": PYTHONS["sglang"]}


@pytest.mark.slow
class TestOlderSGLang(Server):
    kind, updates = "sglang", 50
    settings: ClassVar = {"python": PYTHONS["sglang-0.5"]}


class TestVLLM(Server):
    kind = "vllm"
    # On a CPU its blocks would be as long as the context, so no prefix would be cached.
    settings: ClassVar = {"python": PYTHONS["vllm"], "args": ("--block-size=32",)}
