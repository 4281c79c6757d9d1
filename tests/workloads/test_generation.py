"""Generation, against the real transformers library."""

import json
import time

import pytest
import torch

from ipubench import load_config
from ipubench.launch.rank import RankInfo
from ipubench.results.generation import generation
from ipubench.results.rank import GeneratedBatch
from ipubench.workloads.registry import select
from tests.workloads.test_huggingface import BERT, GPT2, SMALL, flags, transformers

GENERATE = "--benchmark.task=generate", "--workload.new_tokens=5"
LLAMA = flags(*SMALL["LlamaForCausalLM"])


@pytest.fixture(autouse=True)
def without_the_peak(monkeypatch):
    """Measuring it would take most of each test's time."""
    monkeypatch.setattr("ipubench.backends.eager.cpu.CpuExecutor.matmul_peak", lambda _: None)


@pytest.mark.parametrize(
    ("name", "cached_values"),
    [
        # Layers x positions x width; the last new token is never fed back.
        ("GPT2LMHeadModel", 1 * 16 * 16),
        ("LlamaForCausalLM", 2 * 16 * 8),
        ("BartForConditionalGeneration", 1 * (12 + 5) * 16),
        ("T5ForConditionalGeneration", 1 * (12 + 5) * 64),
        ("WhisperForConditionalGeneration", 1 * (10 + 5) * 16),
    ],
)
def test_each_kind_generates_exactly_the_tokens_asked_for(cli, name, cached_values):
    done = cli("train", *flags(*SMALL[name]), *GENERATE, "--train_dataset.varied=true")
    assert done.code == 0, done.err
    generated = done.json["generation"]
    assert generated["new_tokens"] == 5 * done.json["samples"]
    # Keys and values, of two prompts, in FLOAT32.
    assert generated["cache_bytes"] == 2 * 2 * 4 * cached_values
    assert 0 < generated["time_to_first_token"] < done.json["latency_percentiles"]["p50"]
    assert "first token" in done.out and "not a serving engine" in done.out


def test_the_tokens_are_greedy_whatever_the_stored_config_asks_for(tmp_path):
    stored = {"model_type": "gpt2", **GPT2, "vocab_size": 3, "num_beams": 3, "no_repeat_ngram_size": 2}
    (tmp_path / "config.json").write_text(json.dumps(stored))
    keys = {"huggingface": str(tmp_path), "sequence_length": 8, "new_tokens": 9}
    sections = {"workload": keys, "benchmark": {"task": "generate"}, "train_dataset": {"varied": True}}
    chosen = select(load_config(sections))
    generator, dataset = (
        chosen.model.build(chosen.data, eager=True).eval(),
        chosen.data.open(RankInfo()).dataset,
    )
    batch = torch.utils.data.default_collate([dataset[index] for index in range(4)])
    assert batch["attention_mask"][:, -1].all() and not batch["attention_mask"].all()
    for prompt, mask, tokens in zip(*batch.values(), generator(**batch).tokens):
        expected = prompt[mask.bool()]
        for _ in range(9):
            best = generator.model(input_ids=expected[None]).logits[0, -1].argmax()
            expected = torch.cat([expected, best[None]])
        assert tokens[8:].tolist() == expected[-9:].tolist()


def test_the_prefill_counts_for_the_first_token_only(cli, monkeypatch):
    """On a clock that only the model advances: a second for each position that it is given."""
    now, forward = [0.0], transformers.LlamaModel.forward

    def slow_forward(model, input_ids=None, **fields):
        now[0] += input_ids.shape[1]
        return forward(model, input_ids=input_ids, **fields)

    monkeypatch.setattr(transformers.LlamaModel, "forward", slow_forward)
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    generated = cli("train", *LLAMA, *GENERATE).json["generation"]
    assert (generated["time_to_first_token"], generated["time_per_token_percentiles"]["p90"]) == (12, 1)
    assert generated["decode_tokens_per_sec"] == 2


def test_the_decoding_rate_is_all_tokens_over_the_slowest_instance():
    fast, slow = GeneratedBatch(4, (9.0, 1.0, 1.0), None), GeneratedBatch(4, (9.0, 2.0, 2.0), None)
    assert generation([[fast], [slow]]).decode_tokens_per_sec == 16 / 4
    assert generation([[GeneratedBatch(4, (9.0,), None)]]).decode_tokens_per_sec is None


def test_compare_takes_only_runs_that_generate_as_many_tokens(cli, tmp_path):
    for name, count in (("a", 5), ("b", 5), ("c", 1)):
        done = cli("train", *LLAMA, *GENERATE, f"--workload.new_tokens={count}")
        (tmp_path / f"{name}.json").write_text(json.dumps(done.json))
    assert cli("compare", "a.json", "b.json").json["change_percent"] is not None
    assert "workload.new_tokens: 5 -> 1" in cli("compare", "a.json", "c.json").json["differences"]


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ((), "needs a model named in workload.huggingface"),
        (
            flags("bert", BERT),
            "BertForMaskedLM does not generate; set workload.params.architectures to BertLM",
        ),
        (flags("gpt2", {**GPT2, "n_positions": 16}), "workload.new_tokens takes 5; lower it to 11"),
        (flags("gpt2", {**GPT2, "n_positions": 5}), "workload.new_tokens is 5, but"),
        ((*LLAMA, "--benchmark.compile=true"), "cannot be compiled"),
    ],
)
def test_a_refusal_names_its_cause(cli, words, reason):
    done = cli("train", *words, *GENERATE)
    assert done.code == 2 and reason in done.err, done.err


def test_an_ipu_refuses_with_the_reason(cli, sdk):
    for command in ("train", "check"):
        done = cli(command, *LLAMA, *GENERATE, "--benchmark.backend=ipu")
        assert done.code == 2 and "it needs a static graph" in done.err, done.err
