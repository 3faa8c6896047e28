"""The page of a plan, in a real browser."""

import pytest
from playwright.sync_api import expect

from fullpipe.report.plan_page import plan_page
from tests.report.answers import COMMAND, deep, fitting, overflowing
from tests.report.views import AWKWARD_NAME


@pytest.mark.sweep
def test_the_bars_that_cross_the_limit_are_the_ranks_that_overflow(open_html):
    page = open_html(plan_page(fitting(), COMMAND))
    crossing = [
        [bar.bounding_box()["y"] < chart.locator(".limit").bounding_box()["y"] for bar in chart.locator(".rank").all()]
        for chart in page.locator("figure").all()
    ]
    assert crossing == [[False] * 4, [True, False, False, True], [False] * 4]
    expect(page.locator("pre")).to_have_text(COMMAND)
    expect(page.locator("#time")).not_to_contain_text("recomputation")


def test_when_nothing_fits_there_is_a_remedy_and_no_command(open_html):
    page = open_html(plan_page(overflowing(), COMMAND))
    expect(page.locator("#overflow")).to_contain_text("would do: 256")
    assert "torchrun" not in page.content()


@pytest.mark.sweep
@pytest.mark.parametrize("width", [420, 1280])
def test_many_ranks_fit_the_window_and_the_timeline_answers(open_html, width):
    page = open_html(plan_page(deep(), COMMAND))
    page.set_viewport_size({"width": width, "height": 900})
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.locator(".rank").count() == 2 * 64
    canvas = page.locator(".timeline")
    canvas.scroll_into_view_if_needed()
    page.evaluate("new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))")
    canvas.hover()
    expect(page.locator("#tip")).to_contain_text("rank 3")


def test_names_stay_text(open_html):
    page = open_html(plan_page(fitting(AWKWARD_NAME), AWKWARD_NAME))
    expect(page.locator("h1")).to_contain_text(AWKWARD_NAME)
    expect(page.locator("pre")).to_have_text(AWKWARD_NAME)
    assert page.locator("#bold").count() == 0
