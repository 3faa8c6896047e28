"""The peak memory that `fullpipe plan` predicts, against the most that torch's allocator hands out in a step."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.counts import Figure
from tests.null_gpu import NullGpus

_PRESETS = {"h100": "h100", "4090": "rtx4090"}


def _config(model_type, hidden, mlp, heads, kv_heads, vocabulary, **others):
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "vocab_size": vocabulary, "head_dim": 128}
    heads = {"num_attention_heads": heads, "num_key_value_heads": kv_heads}
    return {"model_type": model_type, **sizes, **heads, "max_position_embeddings": 32768, **others}


LLAMA = _config("llama", 4096, 14336, 32, 8, 128256, num_hidden_layers=32)
_QWEN = _config("qwen3", 2560, 9728, 32, 8, 151936, num_hidden_layers=36, tie_word_embeddings=True)
_GEMMA = _config("gemma3_text", 1152, 6912, 4, 1, 262144, num_hidden_layers=26, head_dim=256, sliding_window=512)
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True}
_MIXTURE = _config("qwen3_moe", 2048, 6144, 32, 4, 151936, num_hidden_layers=4, **_EXPERTS)


class Case(NamedTuple):
    """A job with a row in each micro-batch. The planner chooses what the pins leave open."""

    config: dict
    pp: int
    seq_len: int
    pins: dict
    card: str = "h100"


_PLAIN = {"schedule": "1f1b", "recompute": False, "vocab_parallel": False}
_LORA = _PLAIN | {"lora_rank": 16}
_EAGER = {"compile": False}
_SELECTIVE = {"recompute": "selective"}
_HALF = LLAMA | {"num_hidden_layers": 16}
CASES = {
    "Llama-3-8B, pp=4, 8,192 tokens, the planner's layout": Case(LLAMA, 4, 8192, {}),
    "Llama-3-8B, 16 blocks, pp=2, 8,192 tokens, 1F1B": Case(_HALF, 2, 8192, _PLAIN),
    "the same, not compiled": Case(_HALF, 2, 8192, _PLAIN | _EAGER),
    "the same, compiled, ZBV": Case(_HALF, 2, 8192, _PLAIN | {"schedule": "zbv"}),
    "the same, 1F1B, selective": Case(_HALF, 2, 8192, _PLAIN | _SELECTIVE),
    "Llama-3-8B, LoRA, 8,192 tokens": Case(LLAMA, 1, 8192, _LORA),
    "the same, recomputed": Case(LLAMA, 1, 8192, _LORA | {"recompute": True}),
    "Llama-3-8B, QLoRA, 2,048 tokens, RTX 4090": Case(LLAMA, 1, 2048, _LORA | {"quantize": "nf4"}, "4090"),
    "Qwen3-4B, pp=2, 8,192 tokens, ZB1P": Case(_QWEN, 2, 8192, _PLAIN | {"schedule": "zb1p"}),
    "Gemma-3-1B, 8,192 tokens": Case(_GEMMA, 1, 8192, _PLAIN),
    "Qwen3-30B-A3B, 4 blocks, 8,192 tokens": Case(_MIXTURE, 1, 8192, _PLAIN),
    "the same, selective": Case(_MIXTURE, 1, 8192, _PLAIN | _SELECTIVE),
}


def count():
    for name, case in CASES.items():
        peaks = planned_and_allocated(case)
        planned, allocated = max(peaks, key=lambda pair: abs(pair[0] / pair[1] - 1))
        parts = {f"rank {rank}": 100 * (ours / theirs - 1) for rank, (ours, theirs) in enumerate(peaks)}
        what = f"Planned against allocated, {name}: {planned / 1e9:.1f} and {allocated / 1e9:.1f} GB"
        yield Figure(what, 100 * (planned / allocated - 1), "%", at_most=5, parts=parts)


def planned_and_allocated(case):
    """Returns each rank's planned and allocated peak in bytes."""
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(case.config))
        # A process that has run a backward pass, as the profiler does, cannot fork ranks.
        (plan,) = NullGpus(case.card).run(_plan, folder, case)
        ranks = plan.parallel.ranks
        allocated = NullGpus(case.card, ranks).run(_allocated_peak, plan)
    return [(plan.peak_memory[rank * case.pp // ranks], peak) for rank, peak in enumerate(allocated)]


def _plan(folder, case):
    from fullpipe.costs.hardware.devices import preset
    from fullpipe.planner.plan import Job
    from fullpipe.profiling.planning import make_plan

    pins = {"pp": case.pp, "tp": 1, "dp": 1, "microbatches": 2 * case.pp, "slices": 1} | case.pins
    job = Job.of(folder, case.pp * pins["tp"] * pins["dp"], case.seq_len, pins["microbatches"] * pins["dp"], **pins)
    # With `here`, the blocks' trial runs in this process, and leaves none of its tensors in one that is counted.
    return make_plan(job, preset(_PRESETS[case.card]), here=True).plans[0]


def _allocated_peak(plan):
    """Returns the peak of the second step, when the optimizer has its state."""
    import torch

    from tests.null_gpu.models import weightless
    from tests.planned import trainer

    weightless()
    step = trainer(plan)
    step()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()
