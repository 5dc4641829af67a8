"""What follows from the declaration of a metric: totals, Prometheus, the loggers and the docs."""

from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from tailrace.core.metrics import EvalMetrics, StepMetrics, Totals, declared
from tailrace.monitoring.exporters import exposition, point_of
from tailrace.monitoring.progress import Overview
from tests.support.docs_metrics import PAGES, with_tables

STORED = Path(__file__).parents[1] / "stored/daemon-policies/jobs/1/run"
TABLES = {
    "reward_extras": {"format": 0.5},
    "reward_by_source": {"gsm8k": 0.25},
    "stop_reasons": {"length": 3},
    "events": {"tool_call": 2},
}


def first_line(file, record, **changes):
    line = (STORED / file).read_bytes().splitlines()[0]
    return replace(msgspec.json.decode(line, type=record), **TABLES, **changes)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_tables_of_metrics_are_up_to_date(page):
    text = page.read_text()
    assert "<!-- metrics: " in text
    assert with_tables(text) == text, "run `python -m tests.support.docs_metrics`"


@pytest.mark.parametrize("record", [StepMetrics, EvalMetrics])
def test_every_key_of_a_line_is_declared(record):
    assert set(declared(record)) == set(record.__struct_fields__)


def test_the_totals_keep_every_stored_field():
    stored = msgspec.json.decode((STORED / "status.json").read_bytes())["counters"]
    totals = msgspec.convert(stored, Totals, str_keys=True)
    assert stored.items() <= msgspec.json.decode(msgspec.json.encode(totals)).items()


def test_the_loggers_get_each_number_and_each_entry_of_a_table():
    tables = {"reward/format": 0.5, "source/gsm8k": 0.25, "stop_reason/length": 3}
    tables["event/tool_call"] = 2
    step = point_of(first_line("metrics.jsonl", StepMetrics, step=7, lr=0.125, kl=None))
    assert step.step == 7
    assert (tables | {"train/lr": 0.125, "train/nonfinite": 0}).items() <= step.values.items()
    assert not {"train/step", "train/kl", "train/weights_transport"} & set(step.values)
    result = point_of(first_line("evals.jsonl", EvalMetrics, name="test", version=5, k=4))
    assert result.step == 5
    assert {(f"eval/test/{t}", n) for t, n in (tables | {"k": 4}).items()} <= result.values.items()


def test_prometheus_gets_a_counters_total_and_a_gauges_latest_value():
    step = first_line("metrics.jsonl", StepMetrics, trained_tokens=5, reward_mean=0.5, kl=None)
    totals = Totals(trained_tokens=70, nonfinite_steps=2, stop_reasons={"length": 9})
    totals = replace(totals, token_ages={0: 60, 3: 10}, weight_syncs=4, weight_sync_s=1.5)
    totals.seconds["engine"] = {"idle": 8.0}
    run = Overview(phase="running", started_at=0, updated_at=0, counters=totals, last_step=step)
    text = exposition([({"job_id": "1"}, run)], {"queued": 3}).decode()
    assert "tailrace_kl" not in text
    for line in (
        'trained_tokens_total{job_id="1"} 70.0',
        'nonfinite_steps_total{job_id="1"} 2.0',
        'episodes_total{job_id="1",stop_reason="length"} 9.0',
        'reward_mean{job_id="1"} 0.5',
        'source_reward_mean{job_id="1",source="gsm8k"} 0.25',
        'role_seconds_total{activity="idle",job_id="1",role="engine",state="waiting"} 8.0',
        'token_age_versions_bucket{job_id="1",le="2"} 60.0',
        'token_age_versions_sum{job_id="1"} 30.0',
        'weight_sync_seconds_count{job_id="1"} 4.0',
        'jobs{state="queued"} 3.0',
    ):
        assert f"\ntailrace_{line}\n" in text
