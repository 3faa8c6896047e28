import pytest

from fullpipe.schedule import Costs, simulate
from fullpipe.training.output.step_report import render_run_report
from tests.report.views import embedded_data, view


def test_the_prediction_is_scaled_by_compute_time_and_keeps_its_own_bubble():
    predicted = view("1f1b")
    slow_links = Costs.uniform(predicted.timeline.placement, 0.01, 0.01, 0.01, comm=0.005)
    measured = simulate(predicted.schedule, slow_links)
    page = render_run_report("model", "", measured, predicted.timeline, predicted.costs)
    assert [view["end"] for view in embedded_data(page)["views"]] == pytest.approx([measured.makespan, 0.33])
    assert "scaled until total compute time equals the measured total" in page
