"""A model family is one adapter class and one entry in the table."""

import pytest
import torch

from tailrace.core.errors import InputError
from tailrace.core.records import Sampling
from tailrace.engines.builtin.runner import Runner
from tailrace.engines.conformance.bench import load_plain
from tailrace.engines.protocol import Request
from tailrace.models.adapter import ADAPTERS, ModelAdapter, Unfilled, adapter_for
from tailrace.models.config import load_config
from tailrace.training.network import Network
from tailrace.training.packing import Sequence, pack
from tailrace.training.parallel.mesh import Mesh
from tests.support.plans import plan_for, spec_for

PROMPT = [5, 9, 7]


class Sharpened(ModelAdapter):
    """A made-up family whose own forward pass triples its logits."""

    def load(self, folder, **options):
        model, report = super().load(folder, **options)
        model.register_forward_hook(lambda _, __, output: type(output)(logits=3 * output.logits))
        return model, report

    def head(self, model, hidden):
        return 3 * super().head(model, hidden)


class Wrong(Sharpened):
    head = ModelAdapter.head


def network_logprob(plan, token):
    (packed,) = pack([Sequence.ending_in([*PROMPT, token])], 16)
    return Network(plan, Mesh(torch.device("cpu"))).logprobs(packed).item()


def runner_logprob(plan, token):
    runner = Runner(spec_for(plan))
    scheduler = runner.scheduler()
    scheduler.submit(0, Request(PROMPT, 1, Sampling(temperature=0), seed=0))
    ((drawn, logprob, _),) = runner.run(scheduler.schedule())
    assert drawn == token
    return logprob


@pytest.mark.parametrize("logprob_of", [network_logprob, runner_logprob])
def test_a_registered_adapter_runs_its_family(tiny, monkeypatch, logprob_of):
    monkeypatch.setitem(ADAPTERS, "llama", Sharpened)
    logits = load_plain(tiny())(torch.tensor([PROMPT])).logits[0, -1]
    expected, token = (3 * logits).log_softmax(-1).max(-1)
    got = logprob_of(plan_for(tiny(), model__device="cpu"), token.item())
    assert got == pytest.approx(expected.item(), abs=1e-4)
    assert got != pytest.approx(logits.log_softmax(-1).max().item(), abs=1e-2)


@pytest.mark.parametrize("logprob_of", [network_logprob, runner_logprob])
def test_a_registered_adapter_is_checked_against_the_plain_model(tiny, monkeypatch, logprob_of):
    monkeypatch.setitem(ADAPTERS, "llama", Wrong)
    with pytest.raises(InputError, match=r"\(llama\) is not supported: .*differ"):
        logprob_of(plan_for(tiny(), model__device="cpu"), 0)


def test_an_adapter_decides_for_the_planner_and_for_its_family_alone(tiny, monkeypatch):
    class Refusing(ModelAdapter):
        def unsupported(self):
            return "it is made up"

    monkeypatch.setitem(ADAPTERS, "llama", Refusing)
    with pytest.raises(InputError, match="is not supported: it is made up"):
        plan_for(tiny())
    assert type(adapter_for(load_config(str(tiny("gpt2")), {}))) is ModelAdapter


def test_random_values_are_drawn_only_for_tensors_that_keep_them():
    with Unfilled():
        hollow, real = torch.nn.Linear(9, 9, device="meta"), torch.nn.init.normal_(torch.zeros(9))
    assert hollow.weight._version == 0
    assert real.all()
