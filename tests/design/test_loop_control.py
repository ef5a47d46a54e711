"""The round schedule of the design loop."""

import pytest

from pkjax._src.design import loop_control

pytestmark = pytest.mark.default_xla_settings


def test_iterate_rounds_completes_schedule_within_timeout(monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(loop_control.time, "monotonic", lambda: clock[0])
    intervals = []
    criteria = loop_control.StoppingCriteria(None, 20, print)
    for interval in criteria.iterate_rounds(100, 0.5):
        intervals.append(interval)
        clock[0] += 1
    assert len(intervals) <= 10 and intervals[-1][1] == pytest.approx(1) and not criteria.should_stop
