"""Slowdowns of the kinds that people report, as edits to the ordinary jobs."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple, Sequence


class Slowdown(NamedTuple):
    job: str
    kind: str
    where: str
    """A word that the cause's place must hold."""
    setup: str
    """Goes after the imports."""
    edits: Sequence[tuple[str, str]] = ()
    is_steady: bool = True
    """Whether every step pays the same."""


_AFTER_GPT_STEP = "    scheduler.step()\n"
_AFTER_IMAGE_STEP = "            optimizer.step()\n"
_HISTOGRAMS = """
def log_histograms(model):
    return [torch.quantile(weight.detach().flatten(), torch.linspace(0, 1, 11)) for weight in model.parameters()]
"""
SLOWDOWNS = {
    "anomaly detection": Slowdown(
        "small_gpt", "anomaly_detection", "train.py", "torch.autograd.set_detect_anomaly(True)"
    ),
    "histograms in every step": Slowdown(
        "small_gpt",
        "function",
        "log_histograms",
        _HISTOGRAMS,
        [(_AFTER_GPT_STEP, f"{_AFTER_GPT_STEP}    log_histograms(model)\n")],
    ),
    "a callback that saves in every step": Slowdown(
        "text_classifier",
        "function",
        "on_step_end",
        """
import zlib, transformers
class Fingerprint(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, model, **kwargs):
        self.latest = zlib.compress(model.bert.embeddings.word_embeddings.weight.detach().numpy())
""",
        [("    trainer.train()\n", "    trainer.add_callback(Fingerprint())\n    trainer.train()\n")],
    ),
    "a blur of the whole image": Slowdown(
        "image_classifier",
        "function",
        "blur",
        """
from PIL import ImageFilter
def blur(image):
    return image.filter(ImageFilter.GaussianBlur(2))
""",
        [("color_jitter(image), self.size", "color_jitter(blur(image)), self.size")],
    ),
    "gc.collect() in every step": Slowdown(
        "image_classifier",
        "garbage_collection",
        "gc.collect",
        "import gc\nANNOTATIONS = [{'boxes': [[0, 0, 1, 1]]} for _ in range(100_000)]",
        [(_AFTER_IMAGE_STEP, f"{_AFTER_IMAGE_STEP}            gc.collect()\n")],
    ),
    "a length that changes under torch.compile": Slowdown(
        "small_gpt",
        "recompilation",
        "forward",
        "",
        [
            (
                "best_loss = math.inf\n",
                "best_loss = math.inf\nmodel = torch.compile(model, backend='eager', dynamic=False)\n",
            ),
            ("model(inputs, targets)", "model(inputs[:, step // 6 % 7 :], targets[:, step // 6 % 7 :])"),
        ],
        is_steady=False,
    ),
    "a profiler left on": Slowdown(
        "text_classifier",
        "debug_mode",
        "",
        "import tracemalloc\ntracemalloc.start(25)",
    ),
    "workers that load an index each epoch": Slowdown(
        "image_classifier",
        "worker_restart",
        "",
        """
def load_index(worker):
    json.loads(json.dumps([{'id': number, 'tags': ['a', 'b']} for number in range(250_000)]))
""",
        [
            (
                "shuffle=True, num_workers=args.workers",
                "shuffle=True, num_workers=1, worker_init_fn=load_index",
            ),
            ('sorted(root.glob("*/*.jpg"))', 'sorted(root.glob("*/*.jpg"))[::5]'),
        ],
        is_steady=False,
    ),
    "a thread for each core of a larger host": Slowdown(
        "small_gpt", "core_contention", "threads", "torch.set_num_threads(32)"
    ),
    "a history that is never cleared": Slowdown(
        "small_gpt",
        "slowing_down",
        "running_median",
        """
HISTORY = []
def running_median(logits):
    HISTORY.append(logits.detach().flatten()[:12_000].clone())
    return torch.cat(HISTORY).sort().values[len(HISTORY) * 6_000]
""",
        [(_AFTER_GPT_STEP, f"{_AFTER_GPT_STEP}    running_median(logits)\n")],
        is_steady=False,
    ),
}


def plant(slowdown: Slowdown, script: Path) -> None:
    source = script.read_text()
    for old, new in slowdown.edits:
        assert old in source, old
        source = source.replace(old, new, 1)
    imports_end = source.index("\n\n", max(source.rindex("\nimport "), source.rindex("\nfrom ")))
    script.write_text(f"{source[:imports_end]}\n{slowdown.setup}{source[imports_end:]}")
