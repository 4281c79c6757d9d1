"""Two simulated GPUs behind `torch.cuda`: streams whose queues run behind the host, events, and memory statistics.

Values are computed at once on the CPU, and take no device time or memory. `launch` and `allocate` stand for
those. A stream is only the time at which its queue will be empty, so it keeps its pace on a busy machine.
As on a real GPU, reading a value waits for the current stream, and an event cannot be timed until it has passed.
"""

import contextlib
import os
import socket
import time
import warnings

import torch
from torch.overrides import TorchFunctionMode

NAME = "Simulated GPU"
TOTAL_BYTES = 100 * 2**20
BLOCK_BYTES = 2**20
_CPU = torch.device("cpu")


def _wait_until(moment):
    time.sleep(max(moment - time.perf_counter(), 0))


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed, self._moment = enable_timing, None

    def record(self, stream=None):
        self._moment = (stream or current_stream()).idle_at()

    def query(self):
        return self._moment <= time.perf_counter()

    def synchronize(self):
        _wait_until(self._moment)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self.query() and end.query()):
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return 1000 * (end._moment - self._moment)


class Stream:
    def __init__(self, device=None):
        self.gpu, self._busy_until = _gpu(device), 0.0
        self.gpu.streams.append(self)

    def idle_at(self):
        return max(self._busy_until, time.perf_counter())

    def launch(self, seconds):
        self._busy_until = self.idle_at() + seconds

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_stream(self, other):
        self._busy_until = max(self._busy_until, other.idle_at())

    def synchronize(self):
        _wait_until(self.idle_at())


class Gpu:
    def __init__(self, index):
        self.index, self.streams, self.blocks, self.peak_bytes = index, [], [], 0
        self.current_stream = None

    def take_block(self):
        """A block is a socket name, so that processes compete for it, and lose it when they end."""
        machine = os.environ.get("SIMULATED_GPU_MACHINE", os.getpid())
        for slot in range(TOTAL_BYTES // BLOCK_BYTES):
            block = socket.socket(socket.AF_UNIX)
            try:
                block.bind(f"\0simulated-gpu-{machine}-{self.index}-{slot}")
            except OSError:
                block.close()
                continue
            self.blocks.append(block)
            self.peak_bytes = max(self.peak_bytes, len(self.blocks) * BLOCK_BYTES)
            return
        raise RuntimeError("CUDA out of memory.")


_gpus = []


def _gpu(device=None):
    index = getattr(device, "index", device) if not isinstance(device, str) else torch.device(device).index
    return _gpus[index or 0]


def launch(seconds, device=None):
    """Queue a kernel on the current stream, and return at once."""
    current_stream(device).launch(seconds)


def allocate(percent, device=None):
    for _ in range(percent):
        _gpu(device).take_block()


def free(percent, device=None):
    for _ in range(percent):
        _gpu(device).blocks.pop().close()


def current_stream(device=None):
    return _gpu(device).current_stream


@contextlib.contextmanager
def _using(stream):
    before, stream.gpu.current_stream = stream.gpu.current_stream, stream
    try:
        yield
    finally:
        stream.gpu.current_stream = before


def _synchronize(device=None):
    for stream in _gpu(device).streams:
        stream.synchronize()


def _reset_peak(device=None):
    _gpu(device).peak_bytes = len(_gpu(device).blocks) * BLOCK_BYTES


_sync_debug_mode = [0]


def _wait_for_value():
    if _sync_debug_mode[0]:
        warnings.warn("called a synchronizing CUDA operation", stacklevel=3)
    current_stream().synchronize()


def _waiting(read):
    def wait_and_read(tensor, *arguments):
        _wait_for_value()
        return read(tensor, *arguments)

    return wait_and_read


class _OnGpu:
    device = property(lambda _: torch.device("cuda", 0))
    is_cuda, is_cpu = property(lambda _: True), property(lambda _: False)


class GpuTensor(_OnGpu, torch.Tensor):
    """torch gives this class to whatever is computed from such a tensor."""

    item, tolist = _waiting(torch.Tensor.item), _waiting(torch.Tensor.tolist)
    __float__, __bool__ = _waiting(torch.Tensor.__float__), _waiting(torch.Tensor.__bool__)


class GpuParameter(_OnGpu, torch.nn.Parameter):
    pass


def _is_cuda(argument):
    return isinstance(argument, (str, torch.device)) and str(argument).startswith("cuda")


class _Placement(TorchFunctionMode):
    """Sends to the CPU what is meant for a GPU, and gives it the class that says where it is."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name == "__set__" and isinstance(args[0], torch.nn.Parameter) and isinstance(args[1], GpuTensor):
            args[0].__class__ = GpuParameter
        if name in ("cuda", "cpu"):
            func, args, kwargs, name = torch.Tensor.to, (args[0], name), {}, "to"
        target = kwargs.get("device") or (args[1] if name == "to" and len(args) > 1 else None)
        if name == "to" and isinstance(args[0], _OnGpu) and str(target) == "cpu":
            _wait_for_value()
            return func(*args, **kwargs).as_subclass(torch.Tensor)
        if not _is_cuda(target) or name == "_parse_to":
            return func(*args, **kwargs)
        args = [_CPU if _is_cuda(argument) else argument for argument in args]
        kwargs = {key: _CPU if _is_cuda(value) else value for key, value in kwargs.items()}
        return func(*args, **kwargs).as_subclass(GpuTensor)


_API = {
    "Event": Event,
    "Stream": Stream,
    "stream": _using,
    "current_stream": current_stream,
    "synchronize": _synchronize,
    "is_available": lambda: True,
    "is_initialized": lambda: True,
    "is_current_stream_capturing": lambda: False,
    "device_count": lambda: len(_gpus),
    "current_device": lambda: 0,
    "set_device": lambda device: None,
    "get_device_name": lambda device=None: NAME,
    "get_device_capability": lambda device=None: (8, 0),
    "get_sync_debug_mode": lambda: _sync_debug_mode[0],
    "set_sync_debug_mode": lambda mode: _sync_debug_mode.__setitem__(0, mode),
    "empty_cache": lambda: None,
    "get_rng_state": lambda device=None: torch.get_rng_state(),
    "mem_get_info": lambda device=None: (TOTAL_BYTES - len(_gpu(device).blocks) * BLOCK_BYTES, TOTAL_BYTES),
    "get_per_process_memory_fraction": lambda device=None: 1.0,
    "memory_reserved": lambda device=None: len(_gpu(device).blocks) * BLOCK_BYTES,
    "max_memory_allocated": lambda device=None: _gpu(device).peak_bytes,
    "max_memory_reserved": lambda device=None: _gpu(device).peak_bytes,
}


class _GeneratorType(type):
    """A stand-in for the class torch.Generator, whose instances are all on the CPU."""

    real = torch.Generator

    def __call__(cls, device="cpu"):
        return cls.real()

    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.real)


def install(patch=setattr):
    """For good, unless `patch` is monkeypatch's `setattr` and the returned stack is closed."""
    _gpus[:] = [Gpu(0), Gpu(1)]
    for gpu in _gpus:
        gpu.current_stream = Stream(gpu.index)
    for name, replacement in _API.items():
        if hasattr(torch.cuda, name):
            patch(torch.cuda, name, replacement)
    patch(torch, "Generator", _GeneratorType("Generator", (), {}))
    # Below torch's own Python functions, so that each way to reset the statistics is the real one.
    patch(torch.cuda.memory, "_get_device_index", lambda device, optional=False: _gpu(device).index)
    torch._C._cuda_resetPeakMemoryStats = _reset_peak
    stack = contextlib.ExitStack()
    stack.callback(lambda: [free(len(gpu.blocks), gpu.index) for gpu in _gpus])
    stack.enter_context(_Placement())
    return stack
