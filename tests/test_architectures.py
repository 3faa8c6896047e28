"""Each architecture trains exactly or is refused when the pipeline is built."""

import json
import re

import pytest
import transformers

from tests.architectures import (
    ALL,
    EXACT,
    FEATURE_VERDICTS,
    NAMED,
    NOT_APPLICABLE,
    OTHERS,
    PAGE,
    PP,
    REFUSED,
    VARIANTS,
    WRONG,
    documented,
    documented_attention,
    documented_in_slices,
    documented_with_sharing,
    run_type,
)

VERSION, VERDICTS = documented()
BY_VARIANT = json.loads(FEATURE_VERDICTS.read_text())
EXPERTS = ["mixtral", "qwen3_moe", "gpt_oss"]
IN_EVERY_RUN = {"balance": EXPERTS}


def cases():
    for variant in VARIANTS:
        for model_type in NAMED:
            always = model_type in IN_EVERY_RUN.get(variant, ["gemma2", "gpt2", "mixtral"])
            yield pytest.param(model_type, variant, marks=[] if always else [pytest.mark.sweep])


@pytest.mark.every_case
@pytest.mark.parametrize("model_type", NAMED)
def test_a_named_type_is_exact(ranks, model_type):
    result = run_type(ranks(PP), model_type)
    assert result.verdict == EXACT, result
    if transformers.__version__ == VERSION:
        assert result.attention == documented_attention(model_type)


@pytest.mark.parametrize(("model_type", "variant"), list(cases()))
def test_a_named_type_is_exact_with_each_feature(ranks, model_type, variant):
    result = run_type(ranks(PP), model_type, variant)
    assert result.verdict in (EXACT, NOT_APPLICABLE), result


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("hrm_text", "more than once"), ("zamba2", "made by the embedding"), ("prophetnet", "shape")],
)
def test_a_type_that_cannot_be_cut_is_refused_before_any_step(ranks, model_type, reason):
    result = run_type(ranks(PP), model_type)
    assert result.verdict == REFUSED and reason in result.detail, result


def test_seven_experts_are_not_taken_for_the_probes_seven_tokens(ranks):
    assert run_type(ranks(PP), "flex_olmo", "balance").verdict == EXACT


def assert_verdict(result, expected):
    """Under another transformers than the tables', a type that they refuse may have become exact."""
    assert result.verdict in ((expected,) if transformers.__version__ == VERSION else (expected, EXACT)), result


@pytest.mark.parametrize("model_type", OTHERS)
def test_any_other_type_has_its_documented_verdict(ranks, model_type):
    assert_verdict(run_type(ranks(PP), model_type), VERDICTS.get(model_type, EXACT))


@pytest.mark.parametrize("model_type", BY_VARIANT["balance"])
def test_any_other_type_has_its_verdict_with_the_balance_loss(ranks, model_type):
    assert_verdict(run_type(ranks(PP), model_type, "balance"), BY_VARIANT["balance"][model_type])


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", BY_VARIANT["vocabulary"])
def test_any_other_type_has_its_verdict_under_vocabulary_parallelism(ranks, model_type):
    assert_verdict(run_type(ranks(PP), model_type, "vocabulary"), BY_VARIANT["vocabulary"][model_type])


IN_SLICES = documented_in_slices()


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", IN_SLICES)
def test_a_type_has_its_documented_verdict_in_slices(ranks, model_type):
    assert_verdict(run_type(ranks(PP), model_type, "slices"), IN_SLICES[model_type])


SHARING = documented_with_sharing()


@pytest.mark.sweep
@pytest.mark.parametrize("model_type", SHARING)
def test_a_type_has_its_documented_verdict_with_shared_prefixes(ranks, model_type):
    assert_verdict(run_type(ranks(PP), model_type, "shared"), SHARING[model_type])


@pytest.mark.parametrize("model_type", [*EXPERTS, "qwen3_5_moe_text"])
@pytest.mark.parametrize("variant", ["slices, packed", "slices, balance", "shared, balance"])
def test_experts_are_exact_in_slices_and_with_shared_prefixes(ranks, model_type, variant):
    assert run_type(ranks(PP), model_type, variant).verdict == EXACT


def test_the_table_has_every_type_and_counts_them_right():
    exact = [name for name, verdict in VERDICTS.items() if verdict == EXACT]
    assert set(NAMED) <= set(exact) == IN_SLICES.keys()
    assert f"**{list(IN_SLICES.values()).count(EXACT)} are exact in slices" in PAGE.read_text(encoding="utf-8")
    assert f"**{list(SHARING.values()).count(EXACT)} with shared prefixes" in PAGE.read_text(encoding="utf-8")
    assert re.search(rf"of {len(VERDICTS)} types \*\*{len(exact)} are exact", PAGE.read_text(encoding="utf-8"))
    assert list(BY_VARIANT["vocabulary"]) == [name for name in VERDICTS if name not in NAMED]
    tables = VERDICTS, IN_SLICES, SHARING, *BY_VARIANT.values()
    assert WRONG not in [verdict for table in tables for verdict in table.values()]
    assert sorted(VERDICTS) == ALL or transformers.__version__ != VERSION
