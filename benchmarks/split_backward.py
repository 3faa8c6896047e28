"""What splitting the backward costs: B + W beside a plain backward. Run with `python -m benchmarks.split_backward`."""

import time
from statistics import median, quantiles

import torch

from benchmarks.timing import spread
from benchmarks.workloads import WORKLOADS
from fullpipe.backward.deferred import accumulate_weight_grad
from fullpipe.config import PipelineConfig
from fullpipe.features.tensor.plan import plan_tensor_parallel
from fullpipe.models.meta_model import MetaModel
from fullpipe.schedule.families import build
from fullpipe.stages.local_model import LocalModel
from fullpipe.stages.microbatch import Microbatch
from fullpipe.stages.stage import Stage

ROUNDS, BLOCKS = 40, 4


def main() -> None:
    torch.set_num_threads(1)
    workload = WORKLOADS["small"]
    tokens = workload.tokens(0)[: workload.microbatch_size]
    plain = workload.model().model
    hidden = torch.randn(*tokens.shape, plain.config.hidden_size)
    grad, angles = torch.randn_like(hidden), plain.rotary_emb(hidden, torch.arange(workload.seq_len)[None])
    partition = (0, BLOCKS, len(plain.layers) - BLOCKS)
    meta_model = MetaModel(workload.model(), None)
    config = PipelineConfig.of(pp=3, partition=partition, recompute=(0, 0, 0))
    plan = plan_tensor_parallel(meta_model.model, 1)
    local_model = LocalModel(meta_model, config, build("zb1p", 3, 1), plan, torch.device("cpu"), pp_rank=1)
    stage = Stage(local_model.cuts[1], [Microbatch({"input_ids": tokens, "labels": tokens}, 1.0, 0)])

    rounds = []
    for _ in range(2 + ROUNDS):
        output = hidden.clone().requires_grad_()
        for block in plain.layers[:BLOCKS]:
            output = block(output, position_embeddings=angles)
        whole = _seconds(output.backward, grad)
        stage.forward(0, [hidden])
        rounds.append((whole, _seconds(stage.backward_input, 0, [grad]), _seconds(stage.backward_weights, 0)))
    whole, b, w = (1000 * median(column) for column in zip(*rounds[2:], strict=True))
    low, middle, high = quantiles([(b + w) / whole for whole, b, w in rounds[2:]], n=4)
    print(f"plain backward {whole:.0f} ms, B {b:.0f} ms, W {w:.0f} ms")
    print(f"(B + W) / plain, round by round: {middle:.3f} ({low:.3f}–{high:.3f})")
    weights = [weight for block in plain.layers[:BLOCKS] for weight in block.parameters() if weight.ndim == 2]
    print(f"two micro-batches' W as one matmul / as two: {spread(_merged_over_apart(weights, tokens.numel()), '.3f')}")


def _merged_over_apart(weights: list[torch.Tensor], tokens: int) -> list[float]:
    work = [(weight, *([torch.randn(tokens, size) for _ in range(2)] for size in weight.shape)) for weight in weights]

    def apart() -> None:
        for index in range(2):
            for weight, grads, inputs in work:
                accumulate_weight_grad(weight, grads[index], inputs[index])

    def merged() -> None:
        for weight, grads, inputs in work:
            accumulate_weight_grad(weight, torch.cat(grads), torch.cat(inputs))

    return [_seconds(merged) / _seconds(apart) for _ in range(ROUNDS)]


def _seconds(function, *args) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


if __name__ == "__main__":
    main()
