"""Each layout against the unsplit model on the same device. The ranks use NCCL, even where they share a GPU."""

import copy
import math
import os
import time
from itertools import pairwise, product

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoModelForCausalLM

import fullpipe
from fullpipe.checking.parity import full_gradients, quantized_like
from fullpipe.models.adapters.lora import add_adapter
from fullpipe.models.tiny import perturb_constant_weights
from tests.features.prefixes.trees import grouped_rows, padded, random_rows, trunk_units
from tests.generation.cases import make_prompts
from tests.gpu.models import ATTENTION, attention_model, flaw_in_transformers
from tests.gpu.ranks import ON_NULL_GPU
from tests.oracle import make_batch, make_packed_batch, reference_step, tiny, world_size

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # as a rank sees it
PP, TP, DP = {"pp": 2}, {"tp": 2}, {"dp": 2}
FSDP, EP = DP | {"fsdp": True}, DP | {"ep": 2}
DTYPES = (torch.float32, torch.bfloat16)
COMPILER = None if DEVICE == "cuda" else "aot_eager"  # a GPU's default; a CPU's C++ compiler would take minutes
LENGTH = 140 if ON_NULL_GPU else 300 if DEVICE == "cuda" else 24  # a GPU's kernels work in tiles of up to 128 tokens


def size(layout):
    return math.prod(layout.get(axis, 1) for axis in ("pp", "tp", "dp"))


def label(layout):
    return "-".join(axis if count is True else f"{axis}{count}" for axis, count in layout.items()) or "alone"


def build(model, compile=False, **options):
    """A pipeline, and the unsplit model on its device. Compiling takes long, so only a few cases leave it on."""
    reference = copy.deepcopy(model)
    pipe = fullpipe.Pipeline(model, microbatches=4, compile=compile, **options)
    assert pipe.device.type == DEVICE
    assert {weight.device.type for weight in pipe.parameters()} == {"cpu" if "offload_optimizer" in options else DEVICE}
    if world_size() > 1:
        gpu_each = torch.cuda.device_count() >= world_size()
        assert ("nccl" in dist.get_backend()) == (gpu_each or "NCCL_HOSTID" in os.environ)
    return pipe, reference.to(pipe.device)


def moved(batch, device):
    return {key: value.to(device) for key, value in batch.items()}


def both_steps(pipe, reference, seed=0):
    """Both losses. The pipeline is given host tensors, as by a data loader; the replicas' token counts differ."""
    parts = [make_batch(seed=seed * pipe.dp_size + replica) for replica in range(pipe.dp_size)]
    loss = pipe.train_step(parts[pipe.dp_rank])
    return loss.item(), reference_step(reference, [moved(part, pipe.device) for part in parts]).item()


def assert_about(ours, expected, tolerance):
    assert ours == pytest.approx(expected, rel=tolerance), f"{ours} for {expected}"  # pytest explains none on a rank


def assert_near(name, ours, whole, tolerance):
    """Compares this rank's slice alone, so that the check relies on no collective."""
    scale = whole.norm().clamp(min=1e-30)
    if isinstance(ours, DTensor):
        whole = distribute_tensor(
            whole.to(ours.device_mesh.device_type), ours.device_mesh, ours.placements, src_data_rank=None
        ).to_local()
        ours = ours.to_local()
    error = (ours.to(whole.device) - whole).norm() / scale
    assert error <= tolerance, f"{name}: relative error {error}"


def assert_gradients(pipe, reference, tolerance=1e-4):
    for name, weight in pipe.named_parameters():
        if weight.requires_grad:
            assert_near(name, weight.grad, reference.get_parameter(name).grad, tolerance)


def train_and_save(folder, **options):
    pipe, reference = build(tiny(head_dim=64, tie_word_embeddings=True), **options)
    # A large eps keeps Adam from blowing the rounding of a near-zero gradient up to a whole step.
    optimizers = [torch.optim.AdamW(each.parameters(), lr=1e-2, eps=1e-4, fused=True) for each in (pipe, reference)]
    for step in range(3):
        loss, expected = both_steps(pipe, reference, step)
        assert_about(loss, expected, 1e-4)
        assert_gradients(pipe, reference, 1e-3 if step else 1e-4)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 0.5).item()
        assert_about(pipe.clip_grad_norm_(0.5).item(), norm, 1e-4)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    pipe.save_pretrained(folder)
    for name, weight in AutoModelForCausalLM.from_pretrained(folder).named_parameters():
        assert_near(name, weight.detach(), reference.get_parameter(name).detach(), 1e-4)


def in_bf16(**options):
    model, seen = tiny(head_dim=128, tie_word_embeddings=True), set()
    for block in model.model.layers:
        block.register_forward_hook(lambda _, args, output: seen.add(output.dtype))
    pipe, reference = build(model, dtype=torch.bfloat16, **options)
    loss, expected = both_steps(pipe, reference)
    assert torch.bfloat16 in seen
    assert {(weight.dtype, weight.grad.dtype) for weight in pipe.parameters()} == {(torch.float32, torch.float32)}
    assert_about(loss, expected, 1e-2)
    assert_gradients(pipe, reference, 0.1)


def with_dropout(**options):
    """The unsplit model draws other masks, so the oracle is the same layout without recomputation."""
    pipes = [build(tiny(attention_dropout=0.5), **options)[0]]
    pipes.append(build(tiny(attention_dropout=0.5), recompute=True, partition=pipes[0].partition, **options)[0])
    generator = torch.cuda if DEVICE == "cuda" else torch
    batch, state = make_batch(), generator.get_rng_state()
    kept, recomputed = (pipe.train_step(batch).item() for pipe in pipes)
    assert torch.equal(generator.get_rng_state(), state)
    assert_about(recomputed, kept, 1e-6)
    assert pipes[0].eval_step(batch).item() != pytest.approx(kept, rel=1e-4)
    for (name, ours), theirs in zip(pipes[1].named_parameters(), pipes[0].parameters(), strict=True):
        grads = [grad.to_local() if isinstance(grad, DTensor) else grad for grad in (ours.grad, theirs.grad)]
        assert_near(name, *grads, 1e-5)


def sequential(**options):
    torch.manual_seed(0)
    model = nn.Sequential(*(layer for a, b in pairwise([6, 9, 5, 7, 3]) for layer in (nn.Linear(a, b), nn.Tanh())))
    inputs, targets = torch.randn(10, 6), torch.randn(10, 3)
    pipe, reference = build(model, loss_fn=nn.functional.mse_loss, **options)
    expected = nn.functional.mse_loss(reference(inputs.to(pipe.device)), targets.to(pipe.device))
    expected.backward()
    assert_about(pipe.train_step((inputs, targets)).item(), expected.item(), 1e-5)
    assert_gradients(pipe, reference)


def timed(**options):
    pipe, _ = build(tiny(), **options)
    start = time.perf_counter()
    pipe.train_step(make_batch())
    timeline = pipe.timeline()
    seconds = time.perf_counter() - start
    assert [tuple(event.op for event in events) for events in timeline.events] == list(map(tuple, pipe.schedule.orders))
    own = timeline.events[pipe.rank]
    marks = [mark for event in own for mark in (event.start, event.end)]
    assert marks == sorted(marks)
    assert 0 <= marks[0] < marks[-1] <= seconds


def packed(kind, dtype, compile=False, **options):
    """Packed rows, then padded ones. The oracle runs each document alone, in fp32 and with eager attention."""
    pipe, reference = build(attention_model(kind, real_heads=True), dtype=dtype, compile=compile, **options)
    reference.set_attn_implementation("eager")
    loss_tolerance, tolerance = (1e-4, 1e-3) if dtype == torch.float32 else (1e-2, 0.1)
    rows, documents = make_packed_batch(length=LENGTH)
    uneven = make_batch(length=LENGTH)
    for batch, parts in [(rows, documents), (uneven, [uneven])]:
        expected = reference_step(reference, [moved(part, pipe.device) for part in parts])
        assert_about(pipe.train_step(batch).item(), expected.item(), loss_tolerance)
        assert_gradients(pipe, reference, tolerance)
        for weight in (*pipe.parameters(), *reference.parameters()):
            weight.grad = None


def shared(kind, dtype, compile=False, **options):
    """A trunk with trees in the micro-batches, and then other trees, for which nothing is compiled again."""
    model = attention_model(kind, real_heads=True)
    pipe, reference = build(model, dtype=dtype, compile=compile, share_prefixes=True, **options)
    reference.set_attn_implementation("eager")
    loss_tolerance, tolerance = (1e-4, 1e-3) if dtype == torch.float32 else (1e-2, 0.1)
    for step, rows in enumerate([grouped_rows(4, 2, 20, LENGTH // 4, LENGTH), random_rows(0, 10, LENGTH // 2, 30)]):
        expected = reference_step(reference, moved(padded(rows), pipe.device))
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            assert_about(pipe.train_step(padded(rows)).item(), expected.item(), loss_tolerance)
        assert trunk_units(pipe)
        assert_gradients(pipe, reference, tolerance)
        for weight in (*pipe.parameters(), *reference.parameters()):
            weight.grad = None


def shared_compiled(**options):
    shared("grouped", torch.bfloat16, compile=COMPILER, **options)


def compiled(**options):
    packed("grouped", torch.bfloat16, compile=COMPILER, **options)


def generated(dtype, **options):
    """Each greedy token is the unsplit model's best, to within rounding, and a seed fixes a sample."""
    pipe, reference = build(attention_model("grouped", real_heads=True), dtype=dtype, **options)
    prompts = make_prompts()
    for prompt, new in zip(prompts, pipe.generate(prompts, 8, stop_tokens=[]), strict=True):
        ids = torch.tensor([prompt + new], device=pipe.device)
        logits = reference(ids).logits[0, len(prompt) - 1 : -1]
        behind = logits.max(1).values - logits.gather(1, ids[0, len(prompt) :, None])[:, 0]
        assert len(new) == 8
        assert behind.max() <= (1e-4 if dtype == torch.float32 else 0.1), behind
    first, again, other = (pipe.generate(prompts, 8, temperature=1.0, top_p=0.9, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    if dtype == torch.float32:
        assert pipe.generate(prompts[2:3], 8, temperature=1.0, top_p=0.9, seed=1) == first[2:3]


def resumed(folder, **options):
    """A new pipeline goes on from a checkpoint, written in the background, as the one that wrote it does."""

    def start():
        pipe, _ = build(tiny(attention_dropout=0.3), **options)
        return pipe, torch.optim.AdamW(pipe.parameters(), lr=1e-2, eps=1e-4, fused=True)

    def train(pipe, optimizer, steps):
        batches = [make_batch(seed=step * pipe.dp_size + pipe.dp_rank) for step in steps]
        return [record.loss for record in pipe.fit(batches, optimizer, 0.5)]

    pipe, optimizer = start()
    train(pipe, optimizer, [0])
    saving = pipe.save_checkpoint(folder, optimizer, background=True)
    expected = train(pipe, optimizer, [1, 2])
    saving.result()
    pipe, optimizer = start()
    pipe.load_checkpoint(folder, optimizer)
    assert_about(train(pipe, optimizer, [1, 2]), expected, 1e-5)


def in_four_bits(**options):
    """Against the unsplit model with the same rounding, and for decoding, which has a kernel of its own."""
    model = add_adapter(tiny(hidden_size=64, intermediate_size=128, head_dim=16), 2, seed=0)
    perturb_constant_weights(model, 0)
    pipe, reference = build(model, quantize="nf4", **options)
    reference = quantized_like(pipe, reference, torch.float32)[0]
    assert_about(*both_steps(pipe, reference), 1e-4)
    assert_gradients(pipe, reference, 1e-3)
    first = reference(input_ids=torch.tensor([[5]], device=pipe.device)).logits[0, -1].argmax().item()
    assert pipe.generate([[5]], 1) == [[first]]


def with_experts(dtype, **options):
    model = tiny("mixtral", 3, num_local_experts=4, num_experts_per_tok=2)
    pipe, reference = build(model, dtype=dtype, **options)
    assert_about(*both_steps(pipe, reference), 1e-4 if dtype == torch.float32 else 2e-2)
    for name, grad in full_gradients(pipe).items():
        assert_near(name, grad, reference.get_parameter(name).grad, 1e-4 if dtype == torch.float32 else 0.5)


def spread_vocabulary(dtype, **options):
    pipe, reference = build(tiny(tie_word_embeddings=True), dtype=dtype, vocab_parallel=True, **options)
    assert_about(*both_steps(pipe, reference), 1e-4 if dtype == torch.float32 else 1e-2)
    for name, grad in full_gradients(pipe).items():
        assert_near(name, grad, reference.get_parameter(name).grad, 1e-4 if dtype == torch.float32 else 0.1)


def keeps_seed(**options):
    """Building a pipeline tries tiny copies of the model, which must leave the caller's generators alone."""
    model = tiny("qwen2", blocks=3)  # a type that no other case has tried, since a trial's verdict is kept
    generator = torch.cuda if DEVICE == "cuda" else torch
    generator.manual_seed(1234)
    state = generator.get_rng_state()
    build(model, **options)
    assert torch.equal(generator.get_rng_state(), state)


def in_callers_group(**options):
    """With `device_id`, as accelerate starts it, NCCL would put all links' messages on one communicator and stream."""
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % max(1, torch.cuda.device_count()))
    if not dist.is_initialized():
        nccl = DEVICE == "cuda" and (torch.cuda.device_count() >= size(options) or "NCCL_HOSTID" in os.environ)
        dist.init_process_group("nccl" if nccl else "gloo", device_id=device if nccl else None)
    pipe, reference = build(tiny(blocks=6, hidden_size=1024, tie_word_embeddings=True), **options)
    batch = make_batch(length=16 if ON_NULL_GPU else 8 * LENGTH)  # a message too large for real NCCL to buffer
    loss = pipe.train_step(batch)
    assert_about(loss.item(), reference_step(reference, moved(batch, pipe.device)).item(), 1e-4)
    assert_gradients(pipe, reference, 1e-3)


def folder_for(body, tmp_path):
    return [tmp_path / "saved"] if body in (train_and_save, resumed) else []


def case(body, layout, schedule="zbv", **more):
    words = [body.__name__, *(str(value).removeprefix("torch.") for value in more.values()), label(layout), schedule]
    return pytest.param(body, layout | more | {"schedule": schedule}, id="-".join([f"ranks{size(layout)}", *words]))


CASES = [
    case(train_and_save, {}),
    *(case(train_and_save, PP, schedule) for schedule in ("gpipe", "1f1b", "interleaved", "zbv", "dualpipev")),
    *(case(train_and_save, layout) for layout in (TP, DP, FSDP, {"pp": 4}, PP | TP, PP | DP, PP | FSDP, TP | FSDP)),
    case(train_and_save, PP | TP | FSDP),
    *(case(in_bf16, layout) for layout in ({}, PP, TP, FSDP)),
    *(case(with_dropout, layout) for layout in ({}, PP, TP)),
    *(case(body, layout) for body in (sequential, timed) for layout in ({}, PP)),
    *(case(packed, {}, kind=kind, dtype=dtype) for kind in ATTENTION for dtype in DTYPES),
    *(case(packed, layout, kind="window", dtype=torch.bfloat16) for layout in (PP | {"recompute": True}, TP)),
    *(case(packed, {"slices": 3}, kind=kind, dtype=dtype) for kind in ATTENTION for dtype in DTYPES),
    case(packed, PP | {"slices": 4, "recompute": True}, kind="window", dtype=torch.bfloat16),
    *(case(shared, {}, kind=kind, dtype=torch.bfloat16) for kind in ATTENTION),
    case(shared, PP | {"recompute": True}, kind="window", dtype=torch.float32),
    *(case(shared_compiled, layout) for layout in ({}, PP | {"recompute": True})),
    *(case(generated, layout, "1f1b", dtype=dtype) for layout, dtype in [*product([{}], DTYPES), (PP, torch.float32)]),
    *(case(resumed, layout) for layout in ({}, PP, FSDP)),
    *(case(compiled, layout) for layout in ({}, PP | {"recompute": True})),
    *(case(train_and_save, layout | {"offload": True}, "gpipe") for layout in ({}, PP | {"recompute": True})),
    *(case(train_and_save, layout | {"offload_optimizer": True}) for layout in ({}, FSDP)),
    *(case(in_bf16, layout | {"offload_optimizer": True}) for layout in ({}, TP)),
    *(case(train_and_save, layout | {"reshard": True}) for layout in (FSDP, PP | FSDP)),
    *(case(with_experts, layout, "zb1p", dtype=torch.float32) for layout in (TP, EP, PP | EP | {"recompute": True})),
    case(with_experts, EP | FSDP, "1f1b", dtype=torch.bfloat16),
    case(train_and_save, TP | {"sequence_parallel": True}),
    case(in_four_bits, {}, "1f1b"),
    *(case(with_experts, {}, "zb1p", dtype=dtype) for dtype in DTYPES),
    *(case(spread_vocabulary, layout, dtype=dtype) for layout, dtype in [(PP, torch.float32), (PP, torch.bfloat16)]),
    case(keeps_seed, {}),
    *(case(in_callers_group, {"pp": 3}, schedule) for schedule in ("1f1b", "zbv")),  # the only cases on three ranks
]
CASES.sort(key=lambda case: size(case.values[1]))  # so that each pool of ranks is started once


@pytest.mark.parametrize(("body", "options"), CASES)
def test_parity(on_ranks, tmp_path, body, options):
    if body is in_four_bits:
        pytest.importorskip("bitsandbytes")
    if body in (packed, shared) and (
        flaw := flaw_in_transformers(options["kind"], body is shared or "slices" in options)
    ):
        pytest.skip(f"in this version of transformers {flaw}; test_attention.py covers the kernel")
    on_ranks(size(options), body, *folder_for(body, tmp_path), **options)
