import json
import re

from fullpipe.report.view import TimelineView
from fullpipe.schedule import Costs, simulate
from fullpipe.schedule.families import build

AWKWARD_NAME = """</script><b id="bold">a & b's "best"</b><!-- {{ 1 }}"""


def view(schedule, pp=4, microbatches=8, name=None):
    built = build(schedule, pp, microbatches)
    costs = Costs.uniform(built.placement)
    return TimelineView(name or schedule, simulate(built, costs), costs)


def embedded_data(page):
    return json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page)[1])
