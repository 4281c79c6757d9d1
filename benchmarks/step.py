"""Conformer-medium on the CPU: the tuned step beside the plain one, compiled or not, and the measured matmul peak.

python -m benchmarks.step [--rounds N] [--no-compile]
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import lru_cache
from statistics import median

import torch

from benchmarks.stepper import Stepper
from benchmarks.turns import Targets, ratio, take_turns
from ipubench import load_config
from ipubench.backends.eager.cpu import CpuExecutor
from ipubench.host.allocator import keeping_freed_memory
from ipubench.host.cores import usable_cores
from ipubench.probe.matmul import measure_peak
from ipubench.workloads.conformer import costs

PROCESS_LIFETIME = contextlib.ExitStack()
TUNED, PLAIN, PRODUCTS = "tuned, samples/s", "plain, samples/s", "matrix products at the best size, GFLOP/s"
COMPILED = "plain with torch.compile, samples/s"


@lru_cache(maxsize=None)
def stepper(path):
    torch.set_num_threads(usable_cores())
    if path == "tuned":
        PROCESS_LIFETIME.enter_context(keeping_freed_memory())
    settings = (
        {"benchmark.path": "plain", "benchmark.compile": True}
        if path == "compiled"
        else {"benchmark.path": path}
    )
    made = Stepper(CpuExecutor, {**settings, "ipu_options.gradient_accumulation": usable_cores()})
    made.rate()
    return made


def step_rate(path):
    return stepper(path).rate()


def product_rate():
    return measure_peak(torch.device("cpu"), torch.float32, seconds=0.25).flops / 1e9


def tuned_flops_per_sample():
    """What the tuned path really multiplies. Work that it repeats to save memory is left out."""
    config = load_config({})
    width, frames = config.encoder.output_size, costs.subsampled(config.encoder.max_len)
    folded = config.encoder.num_blocks * (frames * width * width + frames * frames * width)
    shared = config.decoder.num_blocks * (frames + config.decoder.max_len) * width * width
    return costs.flops_per_sample(config) - 6 * (folded + shared)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out the peer that takes minutes to compile"
    )
    arguments = parser.parse_args()
    torch.set_num_threads(usable_cores())
    print(f"torch {torch.__version__}, {usable_cores()} threads, {4 * usable_cores()} samples a step")
    # A process each, because the tuned path changes its process's allocator.
    spawn = multiprocessing.get_context("spawn")
    paths = {TUNED: "tuned", PLAIN: "plain", **({} if arguments.no_compile else {COMPILED: "compiled"})}
    with contextlib.ExitStack() as stack:
        contenders = {PRODUCTS: product_rate}
        for name, path in paths.items():
            process = stack.enter_context(ProcessPoolExecutor(1, spawn))
            contenders[name] = lambda process=process, path=path: process.submit(step_rate, path).result()
        rates = take_turns(contenders, arguments.rounds)

    reference, done = costs.flops_per_sample(load_config({})) / 1e9, tuned_flops_per_sample() / 1e9
    print(f"tuned over plain: {ratio(rates, TUNED, PLAIN):.2f}")
    if COMPILED in rates:
        print(f"tuned over plain with torch.compile: {ratio(rates, TUNED, COMPILED):.2f}")
    print(f"plain MFU: {ratio(rates, PLAIN, PRODUCTS) * reference:.2f}")
    harshest = median(rates[TUNED]) * done / max(rates[PRODUCTS])
    print(f"tuned MFU against the fastest round's matmul peak, at {done:.1f} GFLOP: {harshest:.2f}")
    targets = Targets()
    # Wider vectors speed up the products, but not the rest of a step.
    target = 0.65 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 0.78
    for name, gflop in (("the reference count", reference), ("its own count", done)):
        share = ratio(rates, TUNED, PRODUCTS) * gflop
        targets.at_least(f"tuned MFU by {name}, {gflop:.1f} GFLOP", share, target)
    return targets.exit_code


if __name__ == "__main__":
    sys.exit(main())
