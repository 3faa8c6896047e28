"""Trains for one epoch with TRL, saves the model, and writes the steps' seconds, losses and gradient norms."""

import argparse
import json
import os
import time
from pathlib import Path

import datasets
import numpy as np
import peft
import torch
import transformers
import trl

from benchmarks.features.scripts.tokenizer import load_tagged_tokenizer

_TRAINERS = {"sft": "SFT", "dpo": "DPO", "kto": "KTO", "reward": "Reward"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    positionals = {"objective": str, "model": str, "data": Path, "out": Path, "microbatch": int, "accumulation": int}
    for name, kind in (positionals | {"rate": float}).items():
        parser.add_argument(name, type=kind)
    parser.add_argument("--quantize", action="store_true")
    args = parser.parse_args()
    name, adapted = _TRAINERS[args.objective], Path(args.model, "adapter_config.json").exists()
    config = getattr(trl, f"{name}Config")(
        args.out,
        model_init_kwargs=None if adapted else {"dtype": torch.float32},
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        per_device_train_batch_size=args.microbatch,
        gradient_accumulation_steps=args.accumulation,
        train_sampling_strategy="sequential",
        max_length=None,
        num_train_epochs=1,
        learning_rate=args.rate,
        lr_scheduler_type="constant",
        ddp_backend="gloo" if "RANK" in os.environ else None,
        ddp_find_unused_parameters=False,
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
        **{"assistant_only_loss": True} if args.objective == "sft" else {},  # or the newline after an answer is a label
    )
    rows = datasets.Dataset.from_list([json.loads(line) for line in args.data.read_text().splitlines()])
    if args.objective == "kto":  # its trainer shuffles the rows, which this undoes beforehand
        rows = rows.select(np.random.default_rng(config.seed).permutation(len(rows)).argsort())
    model = _adapted_model(args.model, args.quantize) if adapted else args.model
    tokenizer = load_tagged_tokenizer(args.model)
    trainer = getattr(trl, f"{name}Trainer")(model, args=config, train_dataset=rows, processing_class=tokenizer)
    for weight in trainer.model.parameters():
        if weight.requires_grad:  # TRL casts a 4-bit model's adapter to bf16
            weight.data = weight.data.float()
    trainer.add_callback(clock := _Clock())
    trainer.train()
    trainer.save_model()
    if trainer.is_world_process_zero():
        steps = [(log["loss"], log["grad_norm"]) for log in trainer.state.log_history if "loss" in log]
        (args.out / "result.json").write_text(json.dumps({"seconds": clock.seconds, "steps": steps}))


def _adapted_model(adapter: str, quantize: bool) -> peft.PeftModel:
    settings = {"dtype": torch.float32}
    if quantize:
        nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
        settings["quantization_config"] = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    return peft.AutoPeftModelForCausalLM.from_pretrained(adapter, is_trainable=True, **settings)


class _Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__) -> None:
        self._start = time.perf_counter()

    def on_step_end(self, *_, **__) -> None:
        self.seconds = time.perf_counter() - self._start


if __name__ == "__main__":
    main()
