"""From the command's rows to its first loss, and to a model that stops. The oracle is plain transformers."""

import json
from unittest import mock

import pytest
import torch
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from fullpipe.models.tiny import NoTinyCopyError
from tests.cli.test_check import run_here
from tests.data.tools import TEMPLATE, save, tokenizer
from tests.oracle import tiny
from tests.training.jobs import metrics

CHAT = {"messages": [{"role": "user", "content": "Fruit?"}, {"role": "assistant", "content": "A plum."}]}
CHATML = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


@pytest.fixture
def train(ranks, tmp_path):
    def run(model, rows, flags, using=None, code=0, how=run_here):
        model.save_pretrained(tmp_path / "model")
        (using or tokenizer()).save_pretrained(tmp_path / "model")
        paths = [f"--{name}={tmp_path / name}" for name in ("model", "out", "cache")]
        arguments = [*paths, f"--data={save(tmp_path, rows)}", "--schedule=1f1b", "--seq-len=64", *flags.split()]
        found, output = ranks(1).run(how, *arguments, command="train")[0]
        assert found == code, output
        return output

    return run


def llama(vocab_size=258):
    return tiny(blocks=2, vocab_size=vocab_size).eval()


def base_tokenizer():
    made = tokenizer(template=None)
    made.add_tokens(["<|im_start|>", "<|im_end|>"], special_tokens=True)
    return made


def loss_of_each_alone(model, texts):
    rows = [torch.tensor(tokenizer().encode(text + "</s>")) for text in texts]
    total = sum(
        cross_entropy(model(row[None], use_cache=False).logits[0, :-1], row[1:], reduction="sum") for row in rows
    )
    return total.item() / sum(len(row) - 1 for row in rows)


@pytest.mark.parametrize("flags", ["", "--no-pack"])
def test_under_longrope_a_row_has_the_loss_that_it_has_alone(train, tmp_path, flags):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    sizes = {"max_position_embeddings": 64, "original_max_position_embeddings": 16, "pad_token_id": 0}
    model = tiny("phi3", blocks=2, vocab_size=258, rope_parameters=rope, **sizes)
    texts = [*(f"short {n}" for n in range(9)), "a row that is longer than the original positions"]
    rows = [{"text": text} for text in texts]
    assert "ask for 10" in train(model, rows, f"--batch-size 10 --microbatches 2 {flags}", code=2)
    assert "each row runs alone" in train(model, rows, f"--batch-size 10 {flags}")
    assert metrics(tmp_path / "out")[0]["loss"] == pytest.approx(loss_of_each_alone(model, texts), rel=1e-5)


def without_a_tiny_copy(*flags, command):
    with mock.patch("fullpipe.data.isolation.run_on_tiny_copy", side_effect=NoTinyCopyError("none")):
        return run_here(*flags, command=command)


def test_without_a_tiny_copy_the_model_itself_shows_that_it_sees_ahead(train):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("bert", vocab_size=258, initializer_range=0.3, **sizes)
    )
    assert "lets a token see those after it" in train(model, [{"text": "a row"}], "", code=2, how=without_a_tiny_copy)


@pytest.mark.parametrize("how", [run_here, without_a_tiny_copy])
def test_a_model_that_does_not_shift_its_labels_learns_the_next_token(train, tmp_path, how):
    sizes = {"d_model": 32, "decoder_layers": 2, "decoder_attention_heads": 2, "decoder_ffn_dim": 32, "dropout": 0.0}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("bart", vocab_size=258, init_std=0.2, **sizes))
    texts = ["one row", "and a longer one"]
    train(
        model, [{"text": text} for text in texts], f"--lr 0 --microbatches 1 --eval-data {tmp_path}/rows.jsonl", how=how
    )
    (record,) = metrics(tmp_path / "out")
    assert [record["loss"], record["eval_loss"]] == pytest.approx([loss_of_each_alone(model, texts)] * 2, rel=1e-5)


def test_a_base_model_with_a_borrowed_template_stops_at_its_end_of_turn(train, tmp_path):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    flags = f"--chat-template {tmp_path}/chatml.jinja --resize-embeddings --steps 60 --lr 1e-2 --batch-size 1"
    assert "--resize-embeddings" in train(
        llama(), [CHAT], flags.replace("--resize-embeddings", ""), base_tokenizer(), 2
    )
    train(llama(), [CHAT], flags, base_tokenizer())
    saved, model = (kind.from_pretrained(tmp_path / "out/model") for kind in (AutoTokenizer, AutoModelForCausalLM))
    prompt = saved.apply_chat_template(CHAT["messages"][:1], add_generation_prompt=True, return_tensors="pt").input_ids
    assert saved.decode(model.generate(prompt, max_new_tokens=30)[0, prompt.shape[1] :]) == "A plum.<|im_end|>"


@pytest.mark.parametrize("content", [None, "", "Hello"])
def test_a_template_that_is_none_is_refused(train, tmp_path, content):
    if content is not None:
        (tmp_path / "t.jinja").write_text(content)
    assert "--chat-template" in train(llama(), [CHAT], f"--chat-template {tmp_path}/t.jinja", code=2)


def test_the_preview_marks_the_labels_of_each_source_and_trains_nothing(train, tmp_path):
    (tmp_path / "more.jsonl").write_text(json.dumps({"prompt": "[red]\x1b[2J", "completion": "x"}))
    (tmp_path / "t.json").write_text(json.dumps({"chat_template": ">" + TEMPLATE}))
    output = train(llama(), [CHAT], f"--preview --data {tmp_path}/more.jsonl --chat-template {tmp_path}/t.json")
    assert ">user: Fruit?</s>\nassistant: ⟦A plum.</s>⟧" in output and "[red]\\x1b[2J⟦x</s>⟧" in output
    assert "2 rows" in output and not (tmp_path / "out").exists()


def test_an_earlier_run_on_wrong_tokens_says_so(train, tmp_path):
    train(llama(), [CHAT], "")
    state = json.loads((tmp_path / "out/run.json").read_text())
    del state["identity"]["data"]["labels"], state["identity"]["tokenising"]
    (tmp_path / "out/run.json").write_text(json.dumps(state))
    assert "has finished" in train(llama(), [CHAT], "--resume")
    state["identity"]["data"]["labelled tokens"] += 1
    (tmp_path / "out/run.json").write_text(json.dumps(state))
    assert "or packed them wrongly" in train(llama(), [CHAT], "--resume", code=2)


@pytest.mark.sweep
def test_a_lora_run_with_new_tokens_trains_on_and_merges(train, ranks, tmp_path):
    (tmp_path / "chatml.jinja").write_text(CHATML)
    flags = f"--chat-template {tmp_path}/chatml.jinja --resize-embeddings --lora-rank 2 --steps 2 --lr 1e-2"
    train(llama(), [CHAT], flags, base_tokenizer())
    train(llama(), [CHAT], f"--model {tmp_path}/out/model --out {tmp_path}/more --steps 1", base_tokenizer())
    ranks(1).run(run_here, f"{tmp_path}/out", "--merge", f"--out={tmp_path}/merged", command="export")
    saved, model = (kind.from_pretrained(tmp_path / "merged") for kind in (AutoTokenizer, AutoModelForCausalLM))
    ids = saved.apply_chat_template(CHAT["messages"], return_tensors="pt").input_ids[:, :-1]
    labels = ids.masked_fill(torch.arange(ids.shape[1]) < ids.shape[1] - len("A plum.") - 1, -100)
    assert metrics(tmp_path / "more")[0]["loss"] == pytest.approx(model(ids, labels=labels).loss.item(), rel=1e-5)
    assert 259 in model.generation_config.eos_token_id
    assert len({file.stat().st_mode for file in (tmp_path / "merged").iterdir()}) == 1


def test_a_borrowed_template_brings_its_tokens_and_an_export_is_the_runs_model(train, ranks, tmp_path):
    donor = base_tokenizer()
    donor.chat_template = CHATML
    donor.save_pretrained(tmp_path / "instruct")
    (tmp_path / "model").mkdir()
    (tmp_path / "model/chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE}))
    flags = f"--chat-template {tmp_path}/instruct --save-every 1 --save-dtype fp16"
    assert "special token <|im_start|>" in train(llama(), [CHAT], flags, code=2)
    assert "(8 labelled)" in train(llama(), [CHAT], f"{flags} --resize-embeddings")
    ranks(1).run(run_here, f"{tmp_path}/out", f"--out={tmp_path}/export", command="export")
    for folder in (tmp_path / "out/model", tmp_path / "export"):
        assert AutoTokenizer.from_pretrained(folder).chat_template == CHATML
        assert not (folder / "chat_template.json").exists()
        assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.float16


def test_the_summary_says_whether_a_mixture_has_its_balance_loss(train):
    model = tiny("mixtral", blocks=2, vocab_size=258, num_local_experts=4, router_aux_loss_coef=0.02)
    pairs = [{"prompt": "Fruit?", "chosen": " Plum.", "rejected": " Brick."}]
    assert "no balance loss, as the config" in (output := train(model, pairs, "--objective dpo"))
    assert "--balance-loss 0.02 adds it" in output
    output = train(model, pairs, "--objective dpo --balance-loss 0.5 --force")
    assert "includes the experts' balance loss, at --balance-loss 0.5" in output
