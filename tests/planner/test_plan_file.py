import json
import shlex
from pathlib import Path

import pytest

from fullpipe.errors import FullpipeError
from fullpipe.planner.plan_file import dumps, launch_command, read_plan, to_json
from tests.planner.plans import answer_for


def test_the_best_plan_is_at_the_top_level():
    content = json.loads(json.dumps(to_json(answer_for()), allow_nan=False))
    layout = {"tp": 1, "pp": 2, "dp": 1, "schedule": "zbv", "microbatches": 4, "partition": [1, 2, 1, 0]}
    figures = {"fits": True, "step_seconds": 1.5, "mfu": 0.4, "boundary_bytes": 2048, "peak_memory_bytes": [21, 21]}
    assert (layout | figures | {"prediction": True}).items() <= content.items()
    assert len(content["alternatives"]) == 1 and list(content["compared"]) == ["even"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_file_keeps_the_exact_order(tmp_path, encoding):
    answer = answer_for()
    (tmp_path / "plan.json").write_text(dumps(answer), encoding=encoding)
    saved, plan = read_plan(tmp_path / "plan.json"), answer.plans[0]
    assert (saved.job, saved.schedule, saved.fits) == (plan.job, plan.schedule, plan.fits)
    for name in ("partition", "recompute", "chunks"):
        assert saved.pinned[name] == plan.config.get(name)


def test_a_file_may_be_older_than_an_option(tmp_path):
    content, path = json.loads(dumps(answer_for())), tmp_path / "plan.json"
    del content["ep"]

    def read(**keys):
        path.write_text(json.dumps(content | keys))
        return read_plan(path).pinned["ep"]

    assert (read(), read(ep=4)) == (1, 4)
    with pytest.raises(FullpipeError, match='ep is "4"; it must be a value of --ep'):
        read(ep="4")


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ({"version": 2}, "version 2 is newer"),
        ({"tp": "1"}, 'tp is "1"; it must be a whole number'),
        ({"tp": 2}, "tp × pp × dp is 4, but job.gpus is 2"),
        ({"job": {}}, "job.gpus is missing"),
        ({"microbatches": 8}, "microbatches is 8, but the order of ops is for 4"),
        ({"schedule": "1f1b"}, "schedule is 1f1b, but the order of ops is for zbv"),
        ({"partition": [2, 2]}, "length of partition is 2"),
        ({"recompute": -1}, "recompute is -1"),
        ({"orders": {"schedule": "zbv", "ranks": ["0F0,oops"]}}, "rank 0: 'oops' is no op"),
        ({"orders": {"schedule": "zbv", "ranks": ["0B0,0F0"]}}, "schedule zbv"),
        ({"orders": {"schedule": "zbv", "ranks": []}}, "schedule zbv"),
    ],
)
def test_edits_are_refused(tmp_path, edit, message):
    (tmp_path / "plan.json").write_text(json.dumps(json.loads(dumps(answer_for())) | edit))
    with pytest.raises(FullpipeError, match=f"plan.json: .*{message}"):
        read_plan(tmp_path / "plan.json")


@pytest.mark.parametrize(
    ("text", "message"), [("{", "not valid JSON"), ("[]", "not a plan"), ('{"version": 1}', "order of ops is missing")]
)
def test_other_files_are_refused(tmp_path, text, message):
    (tmp_path / "plan.json").write_text(text)
    with pytest.raises(FullpipeError, match=message):
        read_plan(tmp_path / "plan.json")


def test_the_command_spells_out_the_layout():
    answer = answer_for()
    command = launch_command(answer.plans[0], answer.cluster, None)
    assert shlex.split(command)[:4] == ["fullpipe", "train", "--model", "my model"]
    assert "--schedule zbv --microbatches 4 --chunks 2 --partition 1,2,1,0 --recompute-blocks 1,0,0,0" in command


@pytest.mark.parametrize(("dp", "nodes", "each"), [(8, 2, 8), (6, 2, 6)])
def test_several_nodes_start_with_torchrun(dp, nodes, each):
    answer = answer_for(dp=dp)
    command = launch_command(answer.plans[0], answer.cluster, Path("my plan.json"))
    assert command.startswith(f"torchrun --nnodes {nodes} --node-rank $NODE --nproc-per-node {each} ")
    assert "-m fullpipe train --plan 'my plan.json' " in command
