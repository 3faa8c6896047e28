import pytest

from fullpipe.schedule import Costs, simulate
from fullpipe.schedule.families import build
from fullpipe.training.output.report import describe_stragglers, render_run_report
from tests.report.views import embedded_data, view

SCHEDULE = build("1f1b", 2, 4)
EVEN = simulate(SCHEDULE, Costs.uniform(SCHEDULE.placement))
HOSTS = [f"node{rank // 4}" for rank in range(8)]


def test_the_prediction_is_scaled_by_compute_time_and_keeps_its_own_bubble():
    predicted = view("1f1b")
    slow_links = Costs.uniform(predicted.timeline.placement, 0.01, 0.01, 0.01, comm=0.005)
    measured = simulate(predicted.schedule, slow_links)
    page = render_run_report("model", "", measured, predicted.timeline, predicted.costs)
    assert [view["end"] for view in embedded_data(page)["views"]] == pytest.approx([measured.makespan, 0.33])
    assert "scaled until total compute time equals the measured total" in page


def test_a_replica_with_more_rows_and_one_slow_step_are_no_finding():
    steps = [[3, 3, 2, 2] * 2] * 4 + [[30, 3, 2, 2] * 2]
    assert describe_stragglers(steps, EVEN, [3, 2], HOSTS) == []


def test_the_slow_rank_is_named_with_its_host():
    steps = [[3, 3, 2, 2, 3, 3, 3.2, 2]] * 3
    (line,) = describe_stragglers(steps, EVEN, [3, 2], HOSTS)
    assert "Rank 6 on node1" in line and "1.6 times" in line
    assert describe_stragglers(steps[:2], EVEN, [3, 2], HOSTS) == []
