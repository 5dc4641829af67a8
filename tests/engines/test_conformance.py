from typing import ClassVar

import pytest

from tailrace.engines.conformance.suite import Conformance
from tests.support.gpu import DEVICE, ON_GPU
from tests.support.servers import PYTHONS


class TestBuiltin(Conformance):
    kind = "builtin"


@pytest.mark.gpu
class TestBuiltinOnCuda(Conformance):
    kind, device = "builtin", DEVICE
    updates = 200 if ON_GPU else 20


class TestBuiltinUnderGraphs(TestBuiltinOnCuda):
    settings: ClassVar = {"cuda_graphs": True}


@pytest.mark.servers
class TestSGLang(Conformance):
    kind = "sglang"
    settings: ClassVar = {"python": PYTHONS["sglang"]}


@pytest.mark.servers
@pytest.mark.slow
class TestOlderSGLang(Conformance):
    kind, updates = "sglang", 50
    settings: ClassVar = {"python": PYTHONS["sglang-0.5"]}


@pytest.mark.servers
class TestVLLM(Conformance):
    kind = "vllm"
    settings: ClassVar = {"python": PYTHONS["vllm"]}
