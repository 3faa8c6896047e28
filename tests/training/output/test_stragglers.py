from fullpipe.schedule import Costs, simulate
from fullpipe.schedule.families import build
from fullpipe.training.output.stragglers import describe_stragglers

SCHEDULE = build("1f1b", 2, 4)
EVEN = simulate(SCHEDULE, Costs.uniform(SCHEDULE.placement))
HOSTS = [f"node{rank // 4}" for rank in range(8)]


def test_a_replica_with_more_rows_and_one_slow_step_are_no_finding():
    steps = [[3, 3, 2, 2] * 2] * 4 + [[30, 3, 2, 2] * 2]
    assert describe_stragglers(steps, EVEN, [3, 2], HOSTS) == []


def test_the_slow_rank_is_named_with_its_host():
    steps = [[3, 3, 2, 2, 3, 3, 3.2, 2]] * 3
    (line,) = describe_stragglers(steps, EVEN, [3, 2], HOSTS)
    assert "Rank 6 on node1" in line and "1.6 times" in line
    assert describe_stragglers(steps[:2], EVEN, [3, 2], HOSTS) == []
