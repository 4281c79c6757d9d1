"""Compiled models. PopTorch runs `forward` once and replays the graph; here it runs for every micro-batch."""

import torch
from torch.utils._pytree import tree_flatten, tree_map, tree_unflatten

from poptorch import ops, optim
from poptorch.options import Error, Options, OutputMode, ReductionType, ShardedExecution, free_ipus

executors = []
_DEVICE_TYPES = {torch.int64: torch.int32, torch.float64: torch.float32}


class _Executor:
    def __init__(self, model, options, default_output_mode):
        options = options or Options()
        if not isinstance(options, Options):
            raise Error(f"Invalid type: 'options' is of type {type(options)}")
        options.values.frozen = True
        self.model, self.options = model, options
        self._output_mode = options.values.get("outputMode", default_output_mode)
        assert self._output_mode in (OutputMode.Final, OutputMode.All), "not supported by the stand-in"
        # `trace` stays after destroy(), for tests to inspect.
        self.trace = self._signature = None
        self.destroyed = False
        executors.append(self)

    def isCompiled(self):
        return self._signature is not None

    def compile(self, *args, **kwargs):
        if self.isCompiled():
            return
        inputs, count = (args, kwargs), self.options._micro_batches()
        for tensor in filter(torch.is_tensor, tree_flatten(inputs)[0]):
            assert len(torch.atleast_1d(tensor)) % count == 0, "Invalid batch dimension"
        buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
        before = self._tensor_ids()
        with torch.random.fork_rng(devices=[]):
            _, self.trace = self._forward(inputs, 0)
        if self._tensor_ids() != before:
            raise Error(
                "A buffer or parameter is reassigned within the model when calling the forward method."
            )
        values = self.options.values
        is_updated = any(not buffer.equal(saved) for buffer, saved in buffers)
        if is_updated and self.options.replication_factor > 1 and values.get("broadcastBuffers", True):
            raise Error("PopTorch does not support broadcasting buffers.")
        for buffer, saved in buffers:
            buffer.data.copy_(saved)
        ipus = self.trace.ipus
        changes = sum(before != after for before, after in zip(ipus, ipus[1:]))
        is_sharded = isinstance(values.get("setExecutionStrategy"), ShardedExecution)
        self._check_graph(stages=1 if is_sharded else 1 + changes)
        self._check_device(ipus=(max(ipus) + 1) * self.options.replication_factor)
        self._signature = _signature(inputs)

    def __call__(self, *args, **kwargs):
        assert "useOfflineIpuTarget" not in self.options.values, "Trying to run a model on an offline device"
        self.compile(*args, **kwargs)
        if _signature((args, kwargs)) != self._signature:
            raise Error("Input mismatch: shapes, types and non-tensor values must be those of the first call")
        outputs = self._run((args, kwargs))
        if self._output_mode == OutputMode.Final:
            outputs = outputs[-self.options.replication_factor :]
        columns = zip(*(tree_flatten(output)[0] for output in outputs))
        return tree_unflatten([_join(column) for column in columns], tree_flatten(outputs[0])[1])

    def destroy(self):
        if self.isCompiled():
            self._signature, self.destroyed = None, True

    def _tensor_ids(self):
        return [id(tensor) for tensor in (*self.model.parameters(), *self.model.buffers())]

    def _check_device(self, ipus):
        values = self.options.values
        is_offline = "useOfflineIpuTarget" in values
        if ipus > 64:
            raise Error(f"Too many IPUs requested: {ipus}")
        if values.get("useIpuModel"):
            if is_offline:
                raise Error("useOfflineIpuTarget not supported for the IPU model")
        elif is_offline:
            if "useIpuId" in values:
                raise Error("Offline compilation targeting a specific id not supported")
        elif ipus & (ipus - 1) and not values.get("autoRoundNumIPUs"):
            raise Error(f"PopTorch must reserve a power of 2 of IPUs, not {ipus}")
        elif 1 << (ipus - 1).bit_length() > free_ipus():
            raise Error(f"Failed to acquire {ipus} IPU(s)")

    def _forward(self, inputs, index):
        """Run one micro-batch, and return its output and its trace."""

        def micro_batch(leaf):
            if not torch.is_tensor(leaf):
                return leaf
            return _on_device(leaf.chunk(self.options._micro_batches())[index] if leaf.dim() else leaf)

        args, kwargs = tree_map(micro_batch, inputs)
        with ops.tracing() as trace:
            return self.model(*args, **kwargs), trace


class inferenceModel(_Executor):
    def __init__(self, model, options=None):
        super().__init__(model, options, OutputMode.All)
        if self.options.Training.gradient_accumulation != 1:
            raise Error(
                "You must set poptorch.Options().Training.gradientAccumulation to 1 for an inferenceModel"
            )

    def _check_graph(self, stages):
        if self.options.device_iterations < stages:
            raise Error(f"deviceIterations must be at least the number of pipeline stages ({stages})")

    @torch.no_grad()
    def _run(self, inputs):
        return [self._forward(inputs, index)[0] for index in range(self.options._micro_batches())]


class trainingModel(_Executor):
    def __init__(self, model, options=None, optimizer=None):
        if "_standin_wrapped" in vars(model):
            raise RuntimeError("Model has already been wrapped in 'poptorch.trainingModel'.")
        assert model.training
        self.optimizer = optimizer or optim.SGD(model.parameters(), lr=0.01)
        self._device_optimizer = optim.DeviceOptimizer(self.optimizer)
        super().__init__(model, options, OutputMode.Final)
        model._standin_wrapped = True
        # The learning rate of each update made.
        self.rates = []

    def setOptimizer(self, optimizer):
        self._device_optimizer.receive(optimizer, self.isCompiled())

    def destroy(self):
        if self.isCompiled():
            del self.model._standin_wrapped
        super().destroy()

    def _check_graph(self, stages):
        if not self.trace.losses:
            raise Error("Couldn't find a loss in graph!")
        *others, final = self.trace.losses
        if others and any(
            part is None for part in torch.autograd.grad(final.sum(), others, allow_unused=True)
        ):
            raise Error("Multiple independent losses found in graph.")
        if self.options.Training.gradient_accumulation < 2 * stages - 1:
            raise Error(
                f"gradientAccumulation must be at least the number of pipeline stages ({2 * stages - 1})"
            )

    def _run(self, inputs):
        per_update = self.options.Training.gradient_accumulation * self.options.replication_factor
        is_sum = self.options.values.get("accumulationAndReplicationReductionType") is ReductionType.Sum
        outputs = []
        for first in range(0, self.options._micro_batches(), per_update):
            passes = [self._forward(inputs, index) for index in range(first, first + per_update)]
            total = sum(trace.losses[-1].sum() for _, trace in passes)
            self._device_optimizer.update(total if is_sum else total / per_update)
            self.rates.append(self._device_optimizer.learning_rate)
            outputs += [output for output, _ in passes]
        return outputs


def _on_device(tensor):
    return tensor.detach().to(_DEVICE_TYPES.get(tensor.dtype, tensor.dtype))


def _signature(inputs):
    return tree_map(lambda leaf: f"{leaf.shape} {leaf.dtype}" if torch.is_tensor(leaf) else leaf, inputs)


def _join(parts):
    """One output from the outputs of several micro-batches."""
    if not torch.is_tensor(parts[0]):
        return parts[0]
    return _on_device(parts[0] if len(parts) == 1 else torch.cat([torch.atleast_1d(part) for part in parts]))
