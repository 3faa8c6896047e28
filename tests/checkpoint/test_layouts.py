"""Saving through `Pipeline` where ranks hold slices or copies of a stage's weights."""

import weakref

import pytest
import torch
import torch.distributed as dist
from peft import PeftModel
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor
from transformers import AutoModelForCausalLM

import fullpipe
from fullpipe.checkpoint.pretrained import model as pretrained
from fullpipe.checkpoint.pretrained import writing
from fullpipe.errors import FullpipeError
from tests.checkpoint.pretrained.test_model import assert_opens_as, contents
from tests.oracle import make_batch, tiny


def train_and_save(source, target, options):
    """This rank's weights after a step, whole."""
    pipe = fullpipe.Pipeline(source, schedule="1f1b", microbatches=2, **options)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-2, fused=True)
    pipe.train_step(make_batch(rows=2, seed=pipe.dp_rank))
    optimizer.step()
    pipe.save_pretrained(target)
    weights = {name: weight.detach() for name, weight in pipe.named_parameters()}
    return {name: (w.full_tensor() if isinstance(w, DTensor) else w).numpy().copy() for name, w in weights.items()}


@pytest.mark.parametrize("lora_rank", [None, 3])
@pytest.mark.parametrize(
    ("size", "layout"),
    [
        (2, {"tp": 2}),
        (2, {"dp": 2}),
        (2, {"dp": 2, "fsdp": True}),
        (4, {"pp": 2, "tp": 2}),
        pytest.param(4, {"tp": 2, "dp": 2, "fsdp": True}, marks=pytest.mark.sweep),
        pytest.param(8, {"pp": 2, "tp": 2, "dp": 2, "fsdp": True}, marks=pytest.mark.sweep),
    ],
    ids=str,
)
def test_what_is_saved_is_what_every_rank_holds(ranks, tmp_path, size, layout, lora_rank):
    source, target = tmp_path / "in", tmp_path / "out"
    tiny(blocks=2, tie_word_embeddings=True).save_pretrained(source)
    held = ranks(size).run(train_and_save, source, target, layout | {"lora_rank": lora_rank})
    if lora_rank:
        opened = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), target)
        assert all(weight.any() for name, weight in opened.named_parameters() if "lora_B" in name)
    else:
        opened, info = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
        assert not any(info.values()), info
    assert opened.get_output_embeddings().weight is opened.get_input_embeddings().weight
    saved = dict(opened.named_parameters())
    assert {name for weights in held for name in weights} == saved.keys()
    for weights in held:
        for name, weight in weights.items():
            assert torch.equal(saved[name], torch.from_numpy(weight)), name


def save_slices(target, disk_is_full=False):
    """Rank 1 writes. Returns the error, or else the most gathered bytes that were alive at once."""
    model, mesh = tiny(blocks=8), init_device_mesh("cpu", (2,))
    tensors = {name: distribute_tensor(w.detach(), mesh, [Shard(0)]) for name, w in model.named_parameters()}
    gather, gathered, peak = writing.full_tensor, [], 0

    def watched(tensor):
        nonlocal peak
        whole = gather(tensor)
        gathered.append((weakref.ref(whole.untyped_storage()), whole.nbytes))
        peak = max(peak, sum(size for storage, size in gathered if storage() is not None))
        return whole

    def refuse(*_, **__):
        raise OSError("No space left on device")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "full_tensor", watched)
        if disk_is_full:
            patch.setattr(writing, "save_file", refuse)
        try:
            pretrained.save_pretrained(target, model, tensors, dist.group.WORLD, writer=dist.get_rank() == 1)
        except FullpipeError as error:
            return str(error)
    return peak


def test_no_rank_holds_the_whole_model_while_saving(ranks, tmp_path):
    model = tiny(blocks=8)
    assert all(0 < peak < 4 * model.num_parameters() / 3 for peak in ranks(2).run(save_slices, tmp_path))
    assert_opens_as(tmp_path, model)


def test_a_write_error_between_gathers_is_raised_on_all_ranks(ranks, tmp_path):
    first, second = ranks(2).run(save_slices, tmp_path, disk_is_full=True, time_limit=60)
    assert first == second and "rank 1 cannot save" in first and "No space" in first
    assert not contents(tmp_path)
