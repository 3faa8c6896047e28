"""LoRA on a base model whose chat tokens were never trained. The oracles are plain peft and transformers."""

import json

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fullpipe
from fullpipe.errors import FullpipeError
from fullpipe.training import trainer
from tests.cli.test_check import run_here
from tests.data.tools import save, tokenizer
from tests.oracle import tiny
from tests.training.jobs import metrics
from tests.training.test_inputs import CHATML

QUESTION, ANSWER = {"role": "user", "content": "Fruit?"}, {"role": "assistant", "content": "ab"}
CHAT = {"messages": [QUESTION, ANSWER]}
PAIR = {"prompt": [QUESTION], "chosen": [ANSWER], "rejected": [{"role": "assistant", "content": "no"}]}
START, END = 259, 260


def write_base(folder, rows="alike", tied=False):
    """The reserved tokens come first, so that they win a tie with the end of a turn."""
    words = tokenizer(template=CHATML)
    words.add_tokens(["<|reserved|>", "<|im_start|>", "<|im_end|>"], special_tokens=True)
    model = tiny(blocks=2, vocab_size=261, tie_word_embeddings=tied, initializer_range=0.3)
    embedding, head = model.get_input_embeddings().weight.data, model.lm_head.weight.data
    if rows == "alike":
        head[258:] = head[258].clone()
    elif rows == "no input":
        embedding[START] = 0
    for part in (model, words):
        part.save_pretrained(folder / "base")


def run(folder, model, rows, out, flags):
    paths = {"model": folder / model, "data": save(folder, rows), "out": folder / out, "cache": folder / "cache"}
    arguments = [*(f"--{name}={path}" for name, path in paths.items()), "--seq-len=64", "--schedule=1f1b"]
    code, output = run_here(*arguments, "--batch-size=1", *flags.split(), command="train")
    assert code == 0, output
    return output


def run_without_rows(*arguments):
    """As a release that trained no token's row did."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer, "tokens_to_train", lambda *_: [])
        return run(*arguments)


def trained_tokens(adapter):
    by_layer = json.loads((adapter / "adapter_config.json").read_text())["trainable_token_indices"] or {}
    return sorted({token for tokens in by_layer.values() for token in tokens})


@pytest.mark.sweep
@pytest.mark.every_case
@pytest.mark.parametrize("tied", [True, False])
def test_the_model_learns_to_stop(ranks, tmp_path, tied):
    write_base(tmp_path, tied=tied)
    (output,) = ranks(1).run(run, tmp_path, "base", [CHAT], "out", "--lora-rank 4 --steps 30 --lr 3e-2")
    assert "also trains the embeddings of <|im_start|>, <|im_end|>" in output
    words = AutoTokenizer.from_pretrained(tmp_path / "out/model")
    model = peft.PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(tmp_path / "base"), tmp_path / "out/model"
    )
    prompt = words.apply_chat_template([QUESTION], add_generation_prompt=True, return_tensors="pt").input_ids
    generated = model.generate(input_ids=prompt, max_new_tokens=8, eos_token_id=END)
    assert words.decode(generated[0, prompt.shape[1] :]) == "ab<|im_end|>"
    assert model(input_ids=generated[:, :-1]).logits[0, -1].softmax(0)[END] > 0.5  # beside two twins, at most a third


@pytest.mark.every_case
@pytest.mark.parametrize(("rows", "expected"), [("trained", []), ("no input", [START])])
def test_only_untrained_rows_are_trained(ranks, tmp_path, rows, expected):
    write_base(tmp_path, rows)
    ranks(1).run(run, tmp_path, "base", [CHAT], "out", "--lora-rank 2 --steps 1")
    assert trained_tokens(tmp_path / "out/model") == expected


@pytest.mark.sweep
def test_a_run_and_an_adapter_without_rows_gain_them(ranks, tmp_path):
    write_base(tmp_path)
    flags = "--lora-rank 2 --lr 1e-2 --decay constant --warmup 0 --save-every 2 --steps"
    for out, steps in (("whole", 3), ("resumed", 2)):
        ranks(1).run(run_without_rows, tmp_path, "base", [CHAT], out, f"{flags} {steps}")
    ranks(1).run(run, tmp_path, "base", [CHAT], "resumed", f"{flags} 3 --resume")
    losses = [[record["loss"] for record in metrics(tmp_path / out)] for out in ("resumed", "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-6)
    rated = [
        {"prompt": [QUESTION], "completion": PAIR[side], "label": side == "chosen"} for side in ("chosen", "rejected")
    ]
    rated[1]["prompt"] = [{"role": "user", "content": "Nut?"}]
    for objective, rows in (("dpo", [PAIR, PAIR]), ("kto", rated)):
        ranks(1).run(run, tmp_path, "whole/model", rows, objective, f"--objective {objective} --batch-size 2")
    assert trained_tokens(tmp_path / "whole/model") == []
    assert [trained_tokens(tmp_path / out / "model") for out in ("resumed", "dpo", "kto")] == [[START, END]] * 3
    ranks(1).run(run, tmp_path, "dpo/model", [PAIR], "reward", "--objective reward --steps 2 --lr 1e-3")
    first, second = metrics(tmp_path / "reward")
    assert second["loss"] < first["loss"]


def test_a_checkpoints_rows_are_never_dropped_or_given_to_other_tokens(tmp_path):
    write_base(tmp_path)
    fullpipe.Pipeline(tmp_path / "base", lora_rank=2, trainable_tokens=[END]).save_checkpoint(tmp_path / "step")
    for tokens in (None, [START]):
        with pytest.raises(FullpipeError, match=rf"trainable_tokens=\[{END}\]"):
            fullpipe.Pipeline(tmp_path / "base", lora_rank=2, trainable_tokens=tokens).load_checkpoint(
                tmp_path / "step"
            )


def read_batches(folder):
    def batches(model=folder / "base", **options):
        pipe = fullpipe.Pipeline(model, **{"pp": 2} | options)
        return fullpipe.load_batches(pipe, folder / "rows.jsonl", seq_len=64, cache=folder / "cache")

    for options in ({"vocab_parallel": True}, {"pp": 1, "dp": 2, "fsdp": True, "trainable_tokens": [END]}):
        with pytest.raises(FullpipeError, match=rf"<\|im_start\|>.*pass trainable_tokens=\[{START}, {END}\]"):
            batches(lora_rank=2, **options)
    model = AutoModelForCausalLM.from_pretrained(folder / "base")
    with pytest.raises(FullpipeError, match="trainable_tokens"):
        batches(model, lora_rank=2)
    assert len(batches(lora_rank=2, trainable_tokens=[START, END])) == 1
    torch.nn.init.normal_(model.lm_head.weight, generator=torch.Generator().manual_seed(0))
    assert len(batches(model, lora_rank=2)) == 1


@pytest.mark.sweep
def test_load_batches_names_the_tokens_that_the_pipeline_cannot_learn(ranks, tmp_path):
    write_base(tmp_path)
    save(tmp_path, [CHAT])
    ranks(2).run(read_batches, tmp_path)
