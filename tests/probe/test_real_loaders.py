"""The counts and figures that other libraries' loaders and wrappers once got wrong, with those libraries."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from tests.probe.forked import forking_is_safe, measured, started
from tests.probe.test_counts import STEPS, evaluate, forever, loader, trainer

pytestmark = pytest.mark.skipif(not forking_is_safe(), reason="the loops run in forked children")


def test_lightning_s_combined_validation_loader_is_never_counted(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 1)

        def training_step(self, batch):
            return self.net(batch[0]).square().mean()

        def validation_step(self, batches):
            self.net(batches["small"][0]), self.net(batches["large"][0])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    def loop():
        both = {"small": loader(3, size=16), "large": loader(2, size=64)}
        validation = lightning.pytorch.utilities.CombinedLoader(both, "max_size_cycle")
        options = {"logger": False, "enable_checkpointing": False, "default_root_dir": tmp_path}
        lightning.Trainer(accelerator="cpu", max_epochs=99, **options).fit(Task(), loader(4), validation)

    with started(loop) as run:
        steps = measured(run, STEPS)
    assert [taken.step.samples for taken in steps] == [8] * STEPS
    assert any(taken.validation_seconds for taken in steps)


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("torchdata.stateful_dataloader", "StatefulDataLoader"),
        ("ultralytics.data.build", "InfiniteDataLoader"),
    ],
)
def test_a_library_s_own_loader_is_counted_and_described(module, name):
    kind = getattr(pytest.importorskip(module), name)

    def loop():
        model, update = trainer()
        training, validation = (
            kind(TensorDataset(torch.randn(rows, 4)), batch_size=8, num_workers=1) for rows in (32, 16)
        )
        for step, x in enumerate(forever(training)):
            update(model(x))
            for (x,) in validation if step % 4 == 3 else ():
                evaluate(model, x)

    with started(loop) as run:
        assert [taken.step.samples for taken in measured(run, STEPS)] == [8] * STEPS
        assert (run.loader().kind, run.loader().workers) == ("torch", 1)


def test_accelerate_s_bfloat16_is_seen():
    accelerate = pytest.importorskip("accelerate")

    def loop():
        for state in (accelerate.state.AcceleratorState, accelerate.PartialState):
            state._reset_state()  # other tests in this process may have set it
        model, update = trainer(nn.Sequential(nn.Linear(4, 1)))
        model = accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
        for x in forever(loader()):
            update(model(x))

    with started(loop) as run:
        assert run.process.ranks[0].introduction.compute_dtype == "BFLOAT16"
