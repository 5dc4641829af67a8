import json

from tailrace.core.metrics import Span
from tailrace.monitoring import exporters

FIRST, SECOND = Span("trainer", 0, "training", 1.0, 1.5), Span("engine", 3, "generating", 2.0, 4.0)


def events(path, kind):
    return [each for each in json.loads(path.read_text()) if each["ph"] == kind]


def test_the_trace_is_whole_after_each_write_even_one_that_follows_a_kill(tmp_path):
    exporters.Trace(path := tmp_path / "trace.json").add([FIRST, FIRST])
    path.write_bytes(path.read_bytes()[:-20])
    exporters.Trace(path).add([SECOND])
    found = [(each["name"], each["ts"], each["dur"]) for each in events(path, "X")]
    assert found == [("training", 1_000_000, 500_000), ("generating", 2_000_000, 2_000_000)]
    assert events(path, "M")[-1]["args"] == {"name": "engine 3"}
    assert exporters.recent_spans(path) == [FIRST, SECOND]


def test_a_full_trace_gives_way_to_a_new_one_whose_tracks_have_names(tmp_path, monkeypatch):
    monkeypatch.setattr(exporters, "MAX_TRACE_BYTES", 1000)
    writer = exporters.Trace(path := tmp_path / "trace.json")
    for _ in range(3):
        writer.add([FIRST] * 20)
    assert [len(events(each, "X")) for each in tmp_path.iterdir()] == [20, 20]
    assert len(events(path, "M")) == 2
