"""`Pipeline.generate` against transformers' own `generate`."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

import fullpipe
from fullpipe.errors import FullpipeError
from fullpipe.models.tiny import build_tiny_copy
from tests.architectures import default_config
from tests.generation.cases import Letters, make_prompts, reference
from tests.oracle import gather, make_batch, replica_part, tiny, whole, world_size
from tests.training.tiny import BOS, byte_tokenizer

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = {
    "llama": {},
    "gemma2": {"sliding_window": 4, "attn_implementation": "eager", "tie_word_embeddings": False},
    "gpt2": {"tie_word_embeddings": False},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
}
SAMPLED = {"temperature": 0.9, "top_k": 30, "top_p": 0.95}


def run(ranks, size, function, *args, **options):
    return ranks(size).run(function, *args, **options) if size > 1 else [function(*args, **options)]


def greedy(model_type, overrides=None, tp=1, dp=1, lora=False, **options):
    model = tiny(model_type, **MODELS[model_type] | (overrides or {}))
    if lora:
        model = get_peft_model(
            model, LoraConfig("CAUSAL_LM", r=2, target_modules="all-linear", init_lora_weights=False)
        )
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=world_size() // (tp * dp), tp=tp, dp=dp, **options)
    prompts = make_prompts(seed=pipe.dp_rank)[: 7 - 4 * pipe.dp_rank]
    outputs = pipe.generate(prompts, 10)
    assert pipe.generate(prompts, 10, microbatches=3, cache_tokens=70) == outputs
    everyone = enumerate(gather((pipe.dp_rank, outputs)))
    replica = {rank: found for rank, (dp_rank, found) in everyone if dp_rank == pipe.dp_rank}
    assert all(found == outputs for found in replica.values())
    if pipe.rank == min(replica):  # the reference is slow, so one rank of each replica runs it
        assert outputs == reference(model, prompts, 10)


@pytest.mark.parametrize("pp", [1, 2, 3])
@pytest.mark.parametrize("model_type", MODELS)
def test_greedy_tokens_equal_those_of_transformers(ranks, model_type, pp):
    run(ranks, pp, greedy, model_type, schedule="1f1b")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "zbv", "partition": [0, 5, 0, 0]},
        {"schedule": "interleaved", "partition": [2, 0, 3, 0]},
        {"tp": 2},
        {"dp": 2},
        {"dp": 2, "fsdp": True},
        {"lora": True},
    ],
    ids=str,
)
def test_any_layout_gives_the_same_tokens(ranks, options):
    ranks(2).run(greedy, "llama", **options)


@pytest.mark.sweep
@pytest.mark.parametrize("options", [{"tp": 2, "lora": True}, {"dp": 2, "fsdp": True}, {"tp": 2, "dp": 2}], ids=str)
def test_layouts_of_four_ranks(ranks, options):
    ranks(4).run(greedy, "llama", schedule="1f1b", **options)


@pytest.mark.sweep
def test_a_balance_loss_plays_no_part(ranks):
    ranks(2).run(greedy, "qwen3_moe", {"output_router_logits": True})


def long_prompts():
    model, prompts = tiny("gemma2", **MODELS["gemma2"]), make_prompts((3, 1500, 300, 4))
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=2, schedule="1f1b")
    assert pipe.generate(prompts, 8) == reference(model, prompts, 8)


@pytest.mark.sweep
def test_long_prompts_are_read_in_chunks_beside_short_ones(ranks):
    ranks(2).run(long_prompts)


def published():
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    texts = ["The capital of France is", "def fibonacci(n):", "Once", "Water boils at 100 degrees, and it freezes at"]
    prompts = tokenizer(texts).input_ids
    pipe = fullpipe.Pipeline(SMOL, pp=world_size(), schedule="1f1b")
    outputs = pipe.generate(prompts, 16)
    if pipe.rank == 0:
        assert outputs == reference(AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32), prompts, 16)
    halved = fullpipe.Pipeline(SMOL, pp=world_size(), schedule="1f1b", dtype=torch.bfloat16)
    assert halved.generate(prompts[1:2], 1) == [outputs[1][:1]]


@pytest.mark.sweep
@pytest.mark.parametrize("pp", [1, 2, 3])
def test_smollm2(ranks, pp):
    run(ranks, pp, published)


def sampled(tp=1, **options):
    pipe = fullpipe.Pipeline(tiny(), pp=world_size() // tp, tp=tp, schedule="1f1b")
    return pipe.generate(make_prompts(), 8, **SAMPLED | options)


@pytest.mark.sweep
def test_a_sample_depends_on_the_request_and_its_seed_alone(ranks):
    expected = sampled(seed=5)
    assert ranks(3).run(sampled, seed=5, cache_tokens=50) == [expected] * 3
    assert ranks(2).run(sampled, seed=5, tp=2) == [expected] * 2
    assert fullpipe.Pipeline(tiny()).generate(make_prompts()[3:4], 8, seed=5, **SAMPLED) == expected[3:4]
    assert sampled(seed=6) != expected != sampled(temperature=0.0)


def distinct(answers):
    return len(set(map(tuple, answers))) == len(answers)


def equal_prompts(**layout):
    pipe, options = fullpipe.Pipeline(tiny(blocks=2), **layout), {"temperature": 1.0, "stop_tokens": []}
    calls = [pipe.generate([[3, 4]] * 3, 8, n=2, seed=seed, **options) for seed in (None, None, 1, 1)]
    assert calls[2] == calls[3]
    return [answer for call in calls[:3] for answer in call]


def test_equal_prompts_calls_and_replicas_get_different_samples(ranks):
    alone, (first, second) = equal_prompts(), ranks(2).run(equal_prompts, dp=2)
    assert len(first) == 18 and distinct([*first, *second])
    assert ranks(2).run(equal_prompts, pp=2) == [alone] * 2
    assert equal_prompts(seed=1)[:12] != alone[:12]


def test_unseeded_samples_go_on_after_a_checkpoint(tmp_path):
    def sample(pipe):
        return pipe.generate([[3, 4]], 8, temperature=1.0, stop_tokens=[])[0]

    pipe, resumed = (fullpipe.Pipeline(tiny(blocks=1)) for _ in range(2))
    before = sample(pipe)
    pipe.save_checkpoint(tmp_path / "saved")
    resumed.load_checkpoint(tmp_path / "saved")
    assert sample(resumed) == sample(pipe) != before


def test_a_stop_token_that_the_data_brings_holds_at_once_and_after_a_checkpoint(tmp_path):
    tokenizer, model = byte_tokenizer(), tiny(blocks=1, vocab_size=257)
    tokenizer.eos_token = "<s>"  # which is not yet the model's
    model.lm_head = nn.Linear(32, 257)
    model.lm_head.bias.data[BOS] = 100
    (data := tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n')
    pipe, resumed = (fullpipe.Pipeline(copy.deepcopy(model)) for _ in range(2))
    assert pipe.generate([[3]], 3) == resumed.generate([[3]], 3) == [[BOS] * 3]
    fullpipe.load_batches(pipe, data, 1, seq_len=8, tokenizer=tokenizer, cache=tmp_path / "cache")
    assert pipe.generate([[3]], 3) == [[BOS]]
    pipe.save_checkpoint(tmp_path / "saved")
    resumed.load_checkpoint(tmp_path / "saved")
    assert resumed.generate([[3]], 3) == [[BOS]]


def stopping():
    model, prompts = tiny(), make_prompts()
    pipe = fullpipe.Pipeline(copy.deepcopy(model), pp=2, schedule="1f1b")
    free = pipe.generate(prompts, 12, stop_tokens=[])
    assert {len(tokens) for tokens in free} == {12}
    ends = [free[0][3], free[2][0]]
    assert pipe.generate(prompts, 12, stop_tokens=ends) == reference(model, prompts, 12, eos_token_id=ends)
    stop, texts = Letters().decode(free[1][4:6]), [Letters().decode(tokens) for tokens in free]
    expected = [row[: text.index(stop) + 2] if stop in text else row for row, text in zip(free, texts, strict=True)]
    assert pipe.generate(prompts, 12, stop_tokens=[], stop=[stop], tokenizer=Letters()) == expected


def test_stop_tokens_and_stop_strings(ranks):
    ranks(2).run(stopping)


def train(generating, dp=1, **options):
    model = tiny(attention_dropout=0.2).train()
    pipe = fullpipe.Pipeline(model, pp=world_size() // dp, dp=dp, microbatches=2, **options)
    optimizer, losses = torch.optim.SGD(pipe.parameters(), lr=0.5), []
    for step in range(2):
        losses.append(pipe.train_step(replica_part(make_batch(seed=step), pipe)).item())
        if generating:
            pipe.generate(make_prompts()[:2], 3, temperature=1.0)
        optimizer.step()
        optimizer.zero_grad()
    outputs = pipe.generate(make_prompts(), 4)
    weights = [whole(weight).tolist() for weight in pipe.parameters()]
    return losses, weights, outputs, torch.rand(()).item()


@pytest.mark.parametrize("options", [{"dtype": torch.bfloat16}, {"dp": 2, "fsdp": True}], ids=str)
def test_training_does_not_notice_and_generation_sees_the_new_weights(ranks, options):
    assert ranks(2).run(train, True, **options) == ranks(2).run(train, False, **options)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[3], []], {}, r"prompts\[1\]: the prompt is empty"),
        (["hello"], {}, "must be a list of token ids"),
        ([3, 4], {}, "must be a list of token ids"),
        ([[3, 97]], {}, "token id 97"),
        ([[3]], {"max_new_tokens": 0}, "max_new_tokens=0"),
        ([[3]], {"max_new_tokens": 2048}, "2048 positions"),
        ([[3]], {"cache_tokens": 64}, "come to 65, but the cache holds 64"),
        ([[3]], {"microbatches": 0}, "microbatches=0"),
        ([[3]], {"temperature": float("nan")}, "temperature=nan"),
        ([[3]], {"top_p": 0}, "top_p=0"),
        ([[3]], {"top_k": -1}, "top_k=-1"),
        ([[3]], {"stop": ["."]}, "pass tokenizer="),
        ([[3]], {"stop": [""], "tokenizer": Letters()}, "none of them empty"),
    ],
)
def test_bad_input_is_refused(prompts, options, message):
    with pytest.raises(FullpipeError, match=message):
        fullpipe.Pipeline(tiny(blocks=1)).generate(prompts, **options)


def disagreeing():
    pipe = fullpipe.Pipeline(tiny(), pp=2)
    with pytest.raises(FullpipeError, match="different prompts"):
        pipe.generate([[3 + pipe.rank]])
    with pytest.raises(FullpipeError, match="empty"):
        pipe.generate([[3] * pipe.rank])
    assert pipe.generate([]) == []


def test_ranks_refuse_together(ranks):
    ranks(2).run(disagreeing)


def test_a_sequential_is_refused():
    with pytest.raises(FullpipeError, match="Sequential cannot generate"):
        fullpipe.Pipeline(nn.Sequential(nn.Linear(2, 2)), loss_fn=nn.functional.mse_loss).generate([[3]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_counts_padding_as_positions_is_refused(dtype):
    model = tiny("gpt2")
    model.transformer.register_forward_pre_hook(
        lambda module, args, kwargs: (args, kwargs | {"position_ids": None}), with_kwargs=True
    )
    with pytest.raises(FullpipeError, match="differ from its plain ones"):
        fullpipe.Pipeline(model, dtype=dtype).generate([[3]])


def test_a_fault_that_the_rounding_of_bf16_would_hide_is_refused():
    model = build_tiny_copy(default_config("plbart"), 2)
    with pytest.raises(FullpipeError, match="differ from its plain ones"):
        fullpipe.Pipeline(model, dtype=torch.bfloat16, inference=True).generate([[3]])
