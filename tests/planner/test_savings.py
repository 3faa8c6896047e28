"""What the search does when memory is short, on a model of 0.3B parameters and devices that are scaled to it."""

import json
from dataclasses import replace
from functools import cache

import pytest
from transformers import LlamaConfig
from typer.testing import CliRunner

from fullpipe.cli import app
from fullpipe.cli.planned import train_options
from fullpipe.costs.hardware.devices import preset
from fullpipe.errors import FullpipeError
from fullpipe.planner import plan_file
from fullpipe.planner.plan import Job, Memory
from fullpipe.planner.search.answer import search
from fullpipe.planner.search.searcher import preferred_plan
from fullpipe.profiling.planning import ProfiledModel
from fullpipe.report import plan_text

CARD = preset("rtx4090")
QUICK = {"schedule": "1f1b", "vocab_parallel": False, "tp": 1}


@pytest.fixture(scope="module")
def ask(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    sizes = {"hidden_size": 1536, "intermediate_size": 4096, "num_hidden_layers": 12, "num_attention_heads": 12}
    LlamaConfig(vocab_size=1000, **sizes).save_pretrained(folder)
    described = ProfiledModel(job := Job.of(str(folder), 4, 256, 8), CARD)

    @cache
    def answer(gigabytes, lora_rank=None, optimizer="adamw", host=10**12, **pins):
        own = job.with_options(lora_rank=lora_rank, optimizer=optimizer, **QUICK | pins)
        cluster = replace(CARD, memory=int(gigabytes * 1e9), host_memory=host)
        return search(own, cluster, described.variant(own, False))

    return answer


def savings(plan):
    return {name for name in ("quantize", "offload", "offload_optimizer", "reshard") if plan.config.get(name)}


@pytest.mark.sweep
def test_selective_recomputation_is_chosen_where_it_suffices_and_the_plan_file_keeps_it(ask, tmp_path):
    job = Job.of(ask(24).plans[0].job.model, 4, 8192, 8, pp=4, partition=(3, 3, 3, 3), slices=1, offload=False, **QUICK)
    model = ProfiledModel(job, CARD)
    fullest = search(job, CARD, model).plans[0].memory[0]
    answer = search(job, replace(CARD, memory=int(sum(fullest) - 0.2 * fullest.activations)), model)
    plan = answer.plans[0]
    assert plan.fits and plan.config.memory.is_selective
    (tmp_path / "plan.json").write_text(plan_file.dumps(answer))
    assert train_options(tmp_path / "plan.json", data=tmp_path, out=tmp_path).recompute == plan.config.memory.recompute


def test_nothing_is_saved_where_there_is_room(ask):
    assert not savings(ask(24).plans[0]) and not savings(ask(24, 8).plans[0])


def test_fsdp_goes_block_by_block_only_when_it_must(ask):
    roomy, tight = (ask(size, dp=4, fsdp=True, offload_optimizer=False).plans[0] for size in (24, 2))
    assert tight.fits and (savings(roomy), savings(tight)) == (set(), {"reshard"})
    assert tight.traffic["dp"] > roomy.traffic["dp"]


@pytest.mark.sweep
def test_the_optimizer_moves_to_a_host_that_has_room(ask):
    plan = ask(1, pp=4).plans[0]
    assert plan.fits and savings(plan) == {"offload_optimizer"} and min(plan.host_memory) > 1e9
    assert not ask(1, host=10**9, pp=4).plans[0].fits


@pytest.mark.sweep
def test_4_bits_come_last_and_are_announced(ask, tmp_path):
    answer = ask(0.16, 8)
    assert answer.plans[0].fits and "--quantize nf4" in " ".join(plan_text.notes(answer))
    (tmp_path / "plan.json").write_text(plan_file.dumps(answer))
    assert train_options(tmp_path / "plan.json", data=("d",), out=tmp_path).quantize == "nf4"
    assert not ask(0.16, 8, quantize="nf4").chose_quantize


@pytest.mark.every_case
@pytest.mark.sweep
@pytest.mark.parametrize(
    ("gigabytes", "given", "flags", "dropped"),
    [
        (1, {"pp": 4, "offload_optimizer": False}, ("--offload-optimizer",), ("--no-offload-optimizer",)),
        (1.3, {"pp": 4, "host": 0}, ("--optimizer adamw-8bit",), ()),
        (0.16, {"lora_rank": 8, "quantize": "none"}, ("--quantize nf4",), ("--quantize none",)),
        (0.16, {"host": 0}, ("--lora-rank 16", "--quantize nf4"), ()),
    ],
    ids=str,
)
def test_when_nothing_fits_the_smallest_change_is_named(ask, gigabytes, given, flags, dropped):
    answer = ask(gigabytes, **given)
    assert not answer.plans[0].fits and answer.change.plan.fits
    assert (answer.change.flags, answer.change.dropped) == (flags, dropped)
    assert all(words in " ".join(plan_text.explain_overflow(answer)) for words in (*flags, *dropped))


def test_more_gpus_are_advised_with_the_pins_that_they_drop(ask):
    answer = ask(1, host=0, pp=4)
    assert answer.fewest_drops == ("--pp 4",) and "drops your --pp 4" in plan_text.explain_overflow(answer)[-1]


@pytest.mark.parametrize("given", [{"lora_rank": 8, "quantize": "nf4"}, {"optimizer": "muon"}], ids=str)
def test_pins_that_train_would_refuse_are_refused(ask, given):
    with pytest.raises(FullpipeError, match="FSDP"):
        ask(24, dp=4, fsdp=True, **given)


def test_of_plans_within_3_percent_the_one_with_room_wins(ask):
    def plan(seconds, share):
        memory = (Memory(int(share * base.capacity), 0, 0, 0, 0, 0),)
        return replace(base, time={"compute": seconds}, memory=memory)

    base = ask(24).plans[0]
    full, roomy, empty, slow = plan(1, 0.99), plan(1.02, 0.7), plan(1.025, 0.1), plan(1.04, 0.5)
    assert preferred_plan([full, roomy, empty, slow]) is roomy
    assert preferred_plan([full, slow]) is full


@pytest.mark.sweep
def test_a_70b_model_fits_four_24_gb_cards():
    flags = "--model llama3-70b --device rtx4090 --gpus 4 --lora-rank 16 --seq-len 2048 --json"
    plan = json.loads(CliRunner().invoke(app, ["plan", *flags.split()]).stdout)
    assert plan["fits"] and plan["pp"] == 4 and "--quantize nf4" in plan["command"]
