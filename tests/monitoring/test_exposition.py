import re

from tailrace.monitoring.exporters import exposition
from tailrace.monitoring.progress import Overview


def test_each_kind_of_drop_and_failure_is_counted_from_zero():
    run = Overview(phase="starting", started_at=0, updated_at=0)
    text = exposition([({}, run)], {}).decode()
    reasons = re.findall(r'dropped_groups_total\{reason="(\w+)"\} 0.0', text)
    kinds = re.findall(r'reward_failures_total\{kind="(\w+)"\} 0.0', text)
    drops = {"filtered", "reward_failed", "timeout", "error", "too_long", "stale", "unused"}
    assert set(reasons) == drops
    assert set(kinds) == {"error", "timeout", "crash"}
