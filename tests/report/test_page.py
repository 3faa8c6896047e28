"""The HTML page, used in a real browser. What it shows is read from its pixels and its text."""

import re

import pytest
from playwright.sync_api import expect

from fullpipe.report.page import to_html
from tests.report.views import AWKWARD_NAME, view

LEFT, RIGHT = 64, 8  # the margins of a plot
FORWARD, IDLE = [0, 114, 178], [236, 239, 242]


@pytest.fixture
def open_page(open_html):
    return lambda *views, title="title": open_html(to_html(views, title, [title]))


def offset(canvas, across, down):
    box = canvas.bounding_box()
    return {"x": LEFT + across * (box["width"] - LEFT - RIGHT), "y": down * box["height"]}


def pixel(canvas, across, down):
    read = """async (canvas, {x, y}) => {
        await new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)));
        return [...canvas.getContext("2d").getImageData(x, y, 1, 1).data].slice(0, 3);
    }"""
    return canvas.evaluate(read, offset(canvas, across, down))


@pytest.mark.sweep
def test_hovering_names_an_op_and_lights_its_microbatch_in_every_schedule(open_page):
    page = open_page(view("1f1b"), view("gpipe"))
    first, second = page.locator(".timeline").all()
    assert pixel(first, 0.5 / 33, 0.8) == IDLE
    first.hover(position=offset(first, 1.5 / 33, 0.1))
    expect(page.locator("#tip")).to_contain_text("F forward, micro-batch 1 rank 0, stage 0 1 to 2")
    for canvas in (first, second):
        assert pixel(canvas, 3.5 / 33, 0.52) == FORWARD  # the same micro-batch, two ranks on
        assert pixel(canvas, 2.5 / 33, 0.52) != FORWARD
    first.hover(position=offset(first, 0.5 / 33, 0.9))
    expect(page.locator("#tip")).to_contain_text("idle rank 3 0 to 3")
    assert pixel(second, 3.5 / 33, 0.77) == FORWARD


def test_a_click_or_a_number_keeps_a_microbatch_lit(open_page):
    page = open_page(view("gpipe"))
    canvas = page.locator(".timeline")
    canvas.click(position=offset(canvas, 2.5 / 33, 0.1))
    page.mouse.move(0, 0)
    expect(page.get_by_label("Micro-batch")).to_have_value("2")
    assert pixel(canvas, 2.5 / 33, 0.02) == FORWARD != pixel(canvas, 0.5 / 33, 0.02)
    page.get_by_label("Micro-batch").fill("0")
    assert pixel(canvas, 0.5 / 33, 0.02) == FORWARD != pixel(canvas, 2.5 / 33, 0.02)
    page.keyboard.press("Escape")
    assert pixel(canvas, 2.5 / 33, 0.02) == FORWARD


def test_zooming_and_panning(open_page):
    page = open_page(view("1f1b"))
    canvas, shown = page.locator(".timeline"), page.locator("#range")
    page.get_by_label("Zoom in").click()
    expect(shown).to_have_text("8.25 to 24.75")
    canvas.drag_to(canvas, source_position=offset(canvas, 0.1, 0.5), target_position=offset(canvas, 0.9, 0.5))
    expect(shown).to_have_text("0 to 16.5")
    assert pixel(canvas, 3.5 / 16.5, 0.02) == FORWARD
    page.keyboard.press("ArrowRight")
    expect(shown).to_have_text("3.3 to 19.8")
    page.get_by_text("Reset").click()
    expect(shown).to_have_text("0 to 33")


def test_one_long_step_does_not_squeeze_the_others(open_page):
    page = open_page(view("1f1b"), view("gpipe"), view("naive"))
    expect(page.locator("#range")).to_have_text("0 to 34.65")
    page.get_by_label("Zoom out").dblclick()
    expect(page.locator("#range")).to_have_text("0 to 96")


def test_memory_is_read_off_the_chart(open_page):
    page = open_page(view("1f1b"))
    memory = page.locator(".memory")
    memory.hover(position=offset(memory, 5 / 33, 0.05))
    expect(page.locator("#tip")).to_contain_text("rank 0 holds 4")


@pytest.mark.sweep
def test_a_large_step_zooms_down_to_one_op(open_page):
    page = open_page(view("interleaved", 32, 256), view("1f1b", 32, 256), view("gpipe", 32, 256))
    canvas = page.locator(".timeline").first
    canvas.hover(position=offset(canvas, 0.002, 0.01))
    page.mouse.wheel(0, -2000)
    expect(page.locator("#range")).not_to_contain_text("0 to 861")
    canvas.hover(position=offset(canvas, 0.003, 0.01))
    expect(page.locator("#tip")).to_contain_text(re.compile(r"F forward, micro-batch [23]\s+rank 0"))
    page.keyboard.press("0")
    page.get_by_role("link", name="gpipe").click()
    assert pixel(page.locator(".timeline").last, 0.1, 0.01) == FORWARD


def test_names_stay_text(open_page):
    page = open_page(view("1f1b", name=AWKWARD_NAME), title=AWKWARD_NAME)
    expect(page.locator("h1")).to_have_text(AWKWARD_NAME)
    expect(page.locator("h2")).to_contain_text(AWKWARD_NAME)
    assert page.locator("#bold").count() == 0
    assert pixel(page.locator(".timeline"), 0.5 / 33, 0.02) == FORWARD
