"""A Hugging Face model under ipubench, beside a bare hand-written loop and transformers' Trainer.

All take turns on one model, a step at a time and in one process. They train with AdamW's fused kernel and clip
the gradient. The bare loop has no loader: it repeats one batch. ipubench's rate is the one that it reports, so it
includes the loader, and not the setup that a run does once.

With `--benchmark.matmul`, only ipubench's steps use that library.
The default model is BERT-mini, or for `lora` and `generate` a Llama of its size.

python -m benchmarks.models [--config NAME] [--tasks TASK ...] [--rounds N] [--section.key VALUE ...]
"""

from __future__ import annotations

import argparse
import contextlib
import io
import sys
import tempfile
import time

import torch
import transformers

from benchmarks.turns import Targets, print_rates, ratio, take_turns
from ipubench import load_config
from ipubench.cli.arguments import split_overrides
from ipubench.cli.train import Display
from ipubench.host.machine import cpu_name
from ipubench.jobs.config.assembly import assemble
from ipubench.jobs.config.measurement import ConfigRun
from ipubench.probe.speedups import onednn_matmul

OURS, BARE, TRAINER = "ipubench, samples/s", "a bare loop", "transformers' Trainer"
TASKS = ("train", "inference", "lora", "generate")
# BERT-mini. The smaller the model, the more a harness's cost shows.
MINI = {
    "workload.params": "{hidden_size: 256, num_hidden_layers: 4, num_attention_heads: 4, intermediate_size: 1024}"
}
# A Llama of the same size, for the tasks that people give to language models.
LLAMA = {
    "workload.huggingface": "llama",
    "workload.params": "{hidden_size: 256, num_hidden_layers: 4, num_attention_heads: 4, intermediate_size: 1024}",
    "workload.new_tokens": 16,
}
TASK_SETTINGS = {"lora": {"benchmark.task": "train", "workload.lora.r": 8}}
SETTINGS = {
    "ipu_options.device_iterations": 1,
    "train_iterator.batch_size": 2,
    "ipu_options.gradient_accumulation": 1,
    "benchmark.backend": "cpu",
}


class Unwrapped(torch.nn.Module):
    """The same model without ipubench's hook, which picks the loss or the logits from its output."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels=None):
        return self.model.forward(input_ids=input_ids, attention_mask=attention_mask, labels=labels)


class TrainerTurns(transformers.TrainerCallback):
    """Runs `Trainer.train`, and lets the other contenders take their turns between two of its steps."""

    def __init__(self, others, samples, rounds):
        self.others, self.samples, self.rounds = others, samples, rounds
        self.rates = {name: [] for name in [*others, TRAINER]}
        self.start = None

    def on_step_end(self, args, state, control, **kwargs):
        if self.start is not None:
            self.rates[TRAINER].append(self.samples / (time.perf_counter() - self.start))
        if len(self.rates[TRAINER]) == self.rounds:
            control.should_training_stop = True
            return
        for name in list(self.others)[:: 1 if state.global_step % 2 else -1]:
            self.rates[name].append(self.others[name]())
        self.start = time.perf_counter()


def timed(step, samples):
    def rate():
        start = time.perf_counter()
        step()
        return samples / (time.perf_counter() - start)

    rate()
    return rate


def with_trainer(job, model, others, rounds):
    keys = job.config.optimizer
    turns = TrainerTurns(others, job.plan.samples_per_step, rounds)
    samples = job.workload.data.open(job.group.rank).dataset
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=job.plan.samples_per_step,
            max_steps=rounds + 1,
            learning_rate=keys.lr,
            weight_decay=keys.decay,
            max_grad_norm=keys.max_grad_norm,
            optim="adamw_torch_fused",
            use_cpu=True,
            save_strategy="no",
            logging_strategy="no",
            logging_nan_inf_filter=False,
            report_to=[],
            disable_tqdm=True,
        )
        dataset = [samples[at % len(samples)] for at in range((rounds + 1) * job.plan.samples_per_step)]
        transformers.Trainer(model, arguments, train_dataset=dataset, callbacks=[turns]).train()
    print_rates(turns.rates)
    return turns.rates


def measure(config, rounds):
    with contextlib.ExitStack() as stack:
        display = Display(config, stack)
        job = stack.enter_context(assemble(config, display))
        model, samples = Unwrapped(job.model), job.plan.samples_per_step
        batch = job.executor.make_resident(next(job.batches)).concatenated()

        uses_onednn = onednn_matmul.is_enabled()

        def ours():
            if uses_onednn:
                onednn_matmul.enable(force=True)
            with contextlib.redirect_stdout(io.StringIO()):
                seconds = ConfigRun(job, display).take_steps(3, 1).seconds
            onednn_matmul.disable()
            return samples / seconds

        ours()
        if config.benchmark.generates:
            count = config.workload.new_tokens
            # As people call it. ipubench's generation config has no eos token, so the length is the same.
            options = {"max_new_tokens": count, "do_sample": False, "return_dict_in_generate": False}
            bare = torch.inference_mode()(lambda: job.model.model.generate(**batch, **options))
            return take_turns({OURS: ours, BARE: timed(bare, samples)}, rounds)
        if not config.benchmark.trains:
            bare = torch.inference_mode()(lambda: model(**batch).logits)
            return take_turns({OURS: ours, BARE: timed(bare, samples)}, 3 * rounds)
        weights = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.AdamW(weights, config.optimizer.lr, fused=True)

        def bare():
            model(**batch).loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, config.optimizer.max_grad_norm, foreach=True)
            optimizer.step()
            optimizer.zero_grad()

        if config.workload.lora.r:
            return take_turns({OURS: ours, BARE: timed(bare, samples)}, rounds)
        return with_trainer(job, model, {OURS: ours, BARE: timed(bare, samples)}, rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=80)
    parser.add_argument("--config", help="a Hugging Face config, such as bert_base")
    parser.add_argument("--tasks", nargs="+", choices=TASKS)
    words, overrides = split_overrides(sys.argv[1:])
    arguments = parser.parse_args(words)
    print(f"{cpu_name()}, torch {torch.__version__}, transformers {transformers.__version__}")
    targets = Targets()
    for task in arguments.tasks or (TASKS[:2] if arguments.config else TASKS):
        model = {} if arguments.config else LLAMA if task in ("lora", "generate") else MINI
        settings = {**SETTINGS, **model, "benchmark.task": task, **TASK_SETTINGS.get(task, {}), **overrides}
        config = load_config(arguments.config or "bert_base", settings)
        rates = measure(config, arguments.rounds)
        should_gain = config.benchmark.matmul in ("auto", "onednn") and onednn_matmul.is_faster()
        targets.at_least(f"{task} over a bare loop", ratio(rates, OURS, BARE), 1.5 if should_gain else 0.98)
        if TRAINER in rates:
            targets.at_least(f"{task} over Trainer", ratio(rates, OURS, TRAINER), 1)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
