import os

import torch

from poptorch.options import Error

executors = []
_trace = {"ipus": [], "losses": 0}


def BeginBlock(layer_to_call, user_id=None, ipu_id=None):
    if hasattr(layer_to_call, "_standin_ipu"):
        raise Error("module has already been assigned to a block.")
    layer_to_call._standin_ipu = ipu_id
    layer_to_call.register_forward_pre_hook(lambda *_: _trace["ipus"].append(ipu_id))
    return layer_to_call


def identity_loss(x, reduction):
    _trace["losses"] += 1
    return {"sum": x.sum(), "mean": x.mean(), "none": x}[reduction]


class trainingModel:
    def __init__(self, model, options=None, optimizer=None):
        if hasattr(model, "_standin_wrapped"):
            raise RuntimeError("Model has already been wrapped in 'poptorch.trainingModel'.")
        assert model.training
        model._standin_wrapped = options.frozen = True
        self.model, self.options, self.optimizer = model, options, optimizer
        self.signature = self.route = None
        self.rates, self.destroyed = [], False
        self._rate = optimizer.param_groups[0]["lr"]
        self._weights = optimizer.param_groups[0]["params"]
        self._masters = [weight.detach().float().clone() for weight in self._weights]
        self._adam = torch.optim.Adam(self._masters)
        executors.append(self)

    def setOptimizer(self, optimizer):
        self._rate = optimizer.param_groups[0]["lr"]

    def compile(self, *fields, **named):
        values = self.options.values
        self.signature = self._signature(fields, named)
        _trace.update(ipus=[0], losses=0)
        with torch.random.fork_rng(devices=[]):
            self._forward(fields, named, 0)
        if _trace["losses"] != 1:
            raise Error("Couldn't find a single final loss")
        self.route = list(_trace["ipus"])
        stages = 1 + sum(a != b for a, b in zip(self.route, self.route[1:]))
        if values["gradientAccumulation"] < 2 * stages - 1:
            raise Error("poptorch.Options().Training.gradientAccumulation must be at least 2 * stages - 1")
        ipus = (max(self.route) + 1) * values["replicationFactor"]
        if ipus > 64 or (ipus & (ipus - 1) and not values.get("autoRoundNumIPUs")):
            raise Error(f"Too many IPUs, or not a power of two: {ipus}")
        attaches = not (values.get("useOfflineIpuTarget") or values.get("useIpuModel"))
        if attaches and ipus > int(os.environ.get("STANDIN_IPUS", 64)):
            raise Error(f"Failed to acquire {ipus} IPU(s)")

    def __call__(self, *fields, **named):
        values = self.options.values
        assert not values.get("useOfflineIpuTarget"), "Trying to run a model on an offline device"
        if self.signature is None:
            self.compile(*fields, **named)
        if self._signature(fields, named) != self.signature:
            raise Error("Shapes and types must match those of the first call")
        replicas = values["replicationFactor"]
        per_update = values["gradientAccumulation"] * replicas
        for first in range(0, self.options.micro_batches, per_update):
            losses = [self._forward(fields, named, first + at) for at in range(per_update)]
            gradients = torch.autograd.grad(sum(losses) / per_update, self._weights)
            for master, gradient in zip(self._masters, gradients):
                master.grad = gradient.float()
            torch.nn.utils.clip_grad_norm_(self._masters, self.optimizer.max_grad_norm)
            self._adam.param_groups[0]["lr"] = self._rate
            self._adam.step()
            self.rates.append(self._rate)
            for weight, master in zip(self._weights, self._masters):
                weight.data.copy_(master)
        return torch.stack(losses[-replicas:]).detach().squeeze(0)

    def destroy(self):
        self.destroyed = True

    def _signature(self, fields, named):
        tensors = [*fields, *named.values()]
        assert all(isinstance(tensor, torch.Tensor) for tensor in tensors), "inputs must be tensors"
        if any(len(tensor) % self.options.micro_batches for tensor in tensors):
            raise Error("Invalid batch dimension")
        return [(tensor.shape, tensor.dtype) for tensor in tensors]

    def _forward(self, fields, named, number):
        def part(tensor):
            piece = tensor.chunk(self.options.micro_batches)[number]
            return piece.int() if piece.dtype == torch.int64 else piece

        return self.model(*map(part, fields), **{name: part(tensor) for name, tensor in named.items()})
