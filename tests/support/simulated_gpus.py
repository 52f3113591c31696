"""Simulated GPUs on a CPU. Tensors report a CUDA device, and mixing devices raises CUDA's error."""

from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cale_bench.engine import cuda_graphs
from tests.support import fakes

CPU_DEVICE = torch.device("cpu")
INDEXING_FUNCTIONS = Tensor.__getitem__, Tensor.__setitem__
CROSS_DEVICE_FUNCTIONS = Tensor.copy_, Tensor.data.__set__, torch._has_compatible_shallow_copy_type


def get_simulated_device(tensor):
    """Read the device from the tensor's storage, so that views and parameters inherit it."""
    if tensor.is_meta:
        return tensor.device
    return getattr(tensor.untyped_storage(), "simulated_device", CPU_DEVICE)


def set_simulated_device(result, device):
    for tensor in iterate_tensors([result]):
        tensor.untyped_storage().simulated_device = device
    return result


def iterate_tensors(values):
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from iterate_tensors(value)


class SimulatedGpus(TorchFunctionMode):
    def __init__(self, free_bytes):
        super().__init__()
        self.free_bytes = list(free_bytes)  # one value per GPU
        self.current_index = 0

    def resolve_device(self, device):
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        return torch.device("cuda", self.current_index) if device == torch.device("cuda") else device

    def get_memory_info(self, device):
        free_bytes = self.free_bytes[self.resolve_device(device).index]
        return free_bytes, free_bytes

    @contextmanager
    def use_device(self, device):
        previous_index = self.current_index
        self.current_index = self.resolve_device(device).index
        try:
            yield
        finally:
            self.current_index = previous_index

    def wrap_kernel(self, fake_kernel):
        """Return `fake_kernel` with an assertion that all its tensors are on the current GPU."""

        def run_kernel(*args, **kwargs):
            with torch._C.DisableTorchFunction():
                (device,) = set(map(get_simulated_device, iterate_tensors(args)))
                assert device == self.resolve_device("cuda")
                return set_simulated_device(fake_kernel(*args, **kwargs), device)

        return run_kernel

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function == Tensor.device.__get__:
            return get_simulated_device(args[0])
        if function is Tensor.pin_memory:
            return args[0]
        if function is Tensor.cpu:
            return self.move_tensor(args[0], CPU_DEVICE)
        if function is Tensor.to:
            return self.move_tensor(*args, **kwargs)
        if function in CROSS_DEVICE_FUNCTIONS or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)

        if kwargs.get("device") is not None:
            device = self.resolve_device(kwargs["device"])
            kwargs = kwargs | {"device": CPU_DEVICE if device.type == "cuda" else device}
        elif function is torch.autograd.grad:  # gradients are on the device of `inputs`, which is args[1]
            device = self.get_common_device(function, iterate_tensors(args[1:2]))
        else:
            device = self.get_common_device(function, iterate_tensors([*args, *kwargs.values()]))
        if function is Tensor.numpy and device != CPU_DEVICE:
            raise TypeError(f"can't convert {device} device type tensor to numpy.")
        result = function(*args, **kwargs)
        return set_simulated_device(result, device) if device.type == "cuda" else result

    def get_common_device(self, function, tensors):
        """Return the device of `tensors`, or raise if they differ. CPU scalars and indices are exempt."""
        devices = set()
        for position, tensor in enumerate(tensors):
            device = get_simulated_device(tensor)
            is_index = position > 0 and function in INDEXING_FUNCTIONS
            is_exempt = device == CPU_DEVICE and (tensor.ndim == 0 or is_index)
            if not is_exempt:
                devices.add(device)
        if len(devices) > 1:
            raise RuntimeError(f"Expected all tensors to be on the same device, but {function} got {devices}")
        return devices.pop() if devices else CPU_DEVICE

    def move_tensor(self, tensor, *args, copy=False, **kwargs):
        """Simulate `Tensor.to`."""
        if args and isinstance(args[0], Tensor):
            args = get_simulated_device(args[0]), args[0].dtype
        if args and isinstance(args[0], int):
            args = self.resolve_device(args[0]), *args[1:]
        device, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
        source_device = get_simulated_device(tensor)
        device = self.resolve_device(device or source_device)
        if device.type == "meta":
            return tensor.to(device, dtype)
        result = tensor.to(dtype or tensor.dtype, copy=copy or device != source_device)
        return set_simulated_device(result, device)


class SimulatedGraphCapturer(fakes.FakeGraphCapturer):
    """Asserts that a graph has operations of only one GPU, and that this GPU is the current device."""

    def __init__(self, gpus, device):
        self.gpus = gpus
        self.device = device

    def end_capture(self):
        replay_graph = super().end_capture()
        with torch._C.DisableTorchFunction():
            used_devices = set(map(get_simulated_device, iterate_tensors(self.graph.operations)))
        assert used_devices - {CPU_DEVICE} <= {self.device}
        assert self.gpus.current_index == self.device.index

        def replay_without_simulation():
            with torch._C.DisableTorchFunction():
                replay_graph()

        return replay_without_simulation


@contextmanager
def simulate_gpus(monkeypatch, free_bytes, use_cuda_graphs=False):
    """Simulate one GPU per element of `free_bytes`. CUDA graphs are off by default, since capture is slow."""
    gpus = SimulatedGpus(free_bytes)
    with monkeypatch.context() as patch, gpus:
        patch.setattr(torch.cuda, "device", gpus.use_device)
        patch.setattr(torch.cuda, "device_count", lambda: len(gpus.free_bytes))
        patch.setattr(torch.cuda, "mem_get_info", gpus.get_memory_info)
        patch.setattr(cuda_graphs, "GraphCapturer", partial(SimulatedGraphCapturer, gpus))
        patch.setattr(cuda_graphs, "MAX_GRAPH_TOKENS", 128 if use_cuda_graphs else 0)
        patch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)
        patch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # a TorchFunctionMode applies only to its own thread
        yield gpus
