"""The trainers that are timed on one GPU: fullpipe, plain transformers and TRL, each at its good settings."""

from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from tempfile import TemporaryDirectory
from typing import Any

import torch
from huggingface_hub import constants
from tokenizers import Tokenizer, models
from torch import Tensor, nn
from transformers import AttentionInterface, PreTrainedTokenizerFast

import fullpipe
from benchmarks.gpu_jobs import Job

Batch = dict[str, Tensor]
Entrant = tuple[Callable[[Batch], Tensor], list[nn.Parameter]]  # forward and backward, and what they train


def entrants(cuda: bool) -> dict[str, Callable[[Job, torch.device], Entrant]]:
    """Each trainer's likely best comes first, in case the time runs out. A CPU has no FlashAttention backward."""
    AttentionInterface.register("varlen", _varlen)
    attention, label, backend = ("varlen", "varlen flash", "inductor") if cuda else ("sdpa", "sdpa", "aot_eager")
    found = {
        f"transformers, {label}": partial(_plain, attention, None),
        "fullpipe": partial(_pipeline, {}),
        f"TRL, {label}, compiled": partial(_trl, attention, backend),
        f"transformers, {label}, compiled": partial(_plain, attention, backend),
        "fullpipe, not compiled": partial(_pipeline, {"compile": False}),
        "TRL, sdpa": partial(_trl, "sdpa", None),
        "transformers, sdpa": partial(_plain, "sdpa", None),
    }
    if cuda and find_spec("liger_kernel"):
        found[f"transformers, {label}, Liger"] = partial(_plain, attention, "liger")
        found[f"TRL, {label}, Liger"] = partial(_trl, attention, "liger")
    return found


def _pipeline(options: dict[str, Any], job: Job, device: torch.device) -> Entrant:
    pipe = fullpipe.Pipeline(
        job.model(device),
        microbatches=job.microbatches,
        microbatch_shape=(job.microbatch_size, job.seq_len),
        dtype=torch.bfloat16,
        quantize="nf4" if job.four_bits else None,
        **options,
    )
    return pipe.train_step, _trained(pipe)


def _plain(attention: str, backend: str | None, job: Job, device: torch.device) -> Entrant:
    model = _model(attention, backend, job, device, fuse_loss=True)

    def backward(batch: Batch) -> Tensor:
        labels, total = int((batch["labels"] != -100).sum()), torch.zeros((), device=device)
        for part in _microbatches(batch, job):
            extra = {}
            if attention == "varlen":
                starts = (part["position_ids"].flatten() == 0).nonzero()[:, 0].tolist()
                bounds = torch.tensor([*starts, part["input_ids"].numel()], dtype=torch.int32, device=device)
                torch._dynamo.maybe_mark_dynamic(bounds, 0)
                extra = {"cu_seq_lens_q": bounds, "max_length_q": job.seq_len}
            part = {key: value.to(device, non_blocking=True) for key, value in part.items()}
            with torch.autocast(device.type, torch.bfloat16):
                loss = model(**part, **extra, num_items_in_batch=labels).loss
            loss.backward()
            total += loss.detach()
        return total

    return backward, _trained(model)


def _trl(attention: str, backend: str | None, job: Job, device: torch.device) -> Entrant:
    """`SFTTrainer`'s own collator, chunked loss and `training_step`, without its default activation checkpointing."""
    import datasets
    import trl

    constants.HF_HUB_DISABLE_TELEMETRY = True
    words = Tokenizer(models.WordLevel({"<eos>": 0}, unk_token="<eos>"))
    with TemporaryDirectory() as folder:
        trainer = trl.SFTTrainer(
            _model(attention, backend, job, device, fuse_loss=False),
            trl.SFTConfig(
                folder,
                bf16=True,
                use_cpu=device.type == "cpu",
                gradient_checkpointing=False,
                gradient_accumulation_steps=job.microbatches,
                dataset_kwargs={"skip_prepare_dataset": True},
                report_to="none",
            ),
            train_dataset=datasets.Dataset.from_dict({"input_ids": [[0]], "labels": [[0]]}),
            processing_class=PreTrainedTokenizerFast(tokenizer_object=words, eos_token="<eos>", pad_token="<eos>"),
        )
    model = trainer.accelerator.prepare(trainer.model)  # as `train` does, for autocast
    trainer.current_gradient_accumulation_steps = job.microbatches

    def backward(batch: Batch) -> Tensor:
        labels, total = (batch["labels"] != -100).sum().to(device), torch.zeros((), device=device)
        for part in _microbatches(batch, job):
            inputs = trainer.data_collator([_packed_row(*row) for row in zip(*part.values(), strict=True)])
            inputs["max_length_q"] = inputs["max_length_k"] = job.seq_len  # or compiled blocks would be compiled again
            total += trainer.training_step(model, inputs, labels)
        return total

    return backward, _trained(model)


def _packed_row(input_ids: Tensor, position_ids: Tensor, labels: Tensor) -> dict[str, list[int]]:
    """A row as TRL's packing stores it."""
    lengths = position_ids[position_ids.roll(-1) == 0] + 1
    return {
        "input_ids": input_ids.tolist(),
        "labels": labels.tolist(),
        "seq_lengths": lengths.tolist(),
    }


class _InBf16(nn.Module):
    def forward(self, weight: Tensor) -> Tensor:
        return weight.bfloat16()


def _model(attention: str, backend: str | None, job: Job, device: torch.device, fuse_loss: bool) -> Any:
    """`backend` is torch.compile's, or "liger" for that library's kernels."""
    model = job.model(device, attention, quantized=job.four_bits)
    base = model.get_base_model() if job.lora_rank else model
    for module in list(model.modules()):  # autocast leaves the experts' grouped matmul in fp32, which no trainer would
        for name, weight in list(module.named_parameters(recurse=False)):
            if weight.ndim == 3 and backend != "liger":
                nn.utils.parametrize.register_parametrization(module, name, _InBf16(), unsafe=True)
    if backend == "liger":
        from liger_kernel.transformers import _apply_liger_kernel_to_instance

        _apply_liger_kernel_to_instance(base, fused_linear_cross_entropy=fuse_loss)
    elif backend:
        for block in base.model.layers:
            block.compile(backend=backend)
        if fuse_loss:
            base.loss_function = torch.compile(base.loss_function, backend=backend)
    return model


def _microbatches(batch: Batch, job: Job) -> list[Batch]:
    return [{key: value.chunk(job.microbatches)[i] for key, value in batch.items()} for i in range(job.microbatches)]


def _trained(model: Any) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.requires_grad]


def _varlen(module: Any, query: Tensor, key: Tensor, value: Tensor, mask: None, **kwargs: Any) -> tuple[Tensor, None]:
    """What `flash_attention_2` does with packed rows, by torch's copy of that kernel, which needs no install."""
    packed = [tensor.transpose(1, 2).flatten(0, 1).to(torch.bfloat16) for tensor in (query, key, value)]
    bounds, longest = kwargs["cu_seq_lens_q"], kwargs["max_length_q"]
    output = torch.ops.aten._flash_attention_forward(*packed, bounds, bounds, longest, longest, 0.0, True, False)[0]
    return output.unflatten(0, (len(query), -1)), None
