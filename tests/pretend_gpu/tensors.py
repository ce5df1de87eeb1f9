"""Where each tensor lives, and torch's rules about it. A tensor is on the device if its storage is marked."""

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from pretend_gpu.device import is_pinned, on_device, tensors_in

CUDA = torch.device("cuda", 0)

_PROPERTIES = {"device": CUDA, "is_cuda": True, "is_cpu": False}
_NEED_THE_VALUES = {
    *("item", "tolist", "__bool__", "__int__", "__float__", "__index__", "equal", "allclose"),
    *("nonzero", "unique", "unique_consecutive", "bincount", "masked_select"),
}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
_UNINITIALISED = {"empty", "empty_like", "new_empty"}
_BOOKKEEPING = {"_has_compatible_shallow_copy_type", "__set__", "backward", "grad", "view_as", "expand_as"}
_MOST_JUNK = 1 << 24  # Elements. A larger tensor is left untouched, so that it takes no memory.


def fill_with_junk(tensor):
    tensor.fill_(float("nan") if tensor.is_floating_point() else 0x7B)


class Placement(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self._device = device

    def __torch_function__(self, function, types, arguments=(), options=None):
        name, options = getattr(function, "__name__", ""), dict(options or {})
        if function is torch.device or name == "_parse_to":
            return function(*arguments, **options)
        if name == "__get__" and (field := getattr(function.__self__, "__name__", "")) in _PROPERTIES:
            return _PROPERTIES[field] if on_device(arguments[0]) else function(*arguments)
        if name in ("to", "cpu", "cuda", "copy_", "pin_memory"):
            return getattr(self, f"_{name}")(*arguments, **options)
        if options.pop("pin_memory", False):
            return self._pin_memory(function(*arguments, **options))
        given, asked = tensors_in((arguments, options)), options.get("device")
        touches = any(map(on_device, given))
        if not (touches if asked is None else torch.device(asked).type == "cuda"):
            return function(*arguments, **options)
        if asked is not None:
            options["device"] = "cpu"
        self._check(name, arguments, options, given if asked is None else [])
        result = function(*arguments, **options)
        if name in _BOOKKEEPING and not on_device(given[0]):
            return result
        if name in _UNINITIALISED and result.numel() < _MOST_JUNK:
            fill_with_junk(result.detach())
        made = [self._device.place(tensor) for tensor in tensors_in(result) if not on_device(tensor)]
        in_place = name == "__setitem__" or "out" in options or (name.endswith("_") and name != "__get__")
        if name not in _UNINITIALISED and (made or (in_place and name not in ("__getitem__", "__len__"))):
            self._device.ran(function, arguments, options, result)
        return result

    def _check(self, name, arguments, options, given):
        if name in ("numpy", "__array__"):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if options.get("generator") is not None:
            raise RuntimeError("Expected a 'cuda' device type for generator but found 'cpu'")
        if name in ("__getitem__", "__setitem__"):
            self._check_indexing(*arguments)
        elif name not in _BOOKKEEPING and any(tensor.ndim and not on_device(tensor) for tensor in given):
            raise RuntimeError(f"Expected all tensors to be on the same device, in {name}")
        sized_by_values = (name == "repeat_interleave" and given[len(arguments) > 1 :]) or (
            name == "where" and len(arguments) == 1
        )
        if name in _NEED_THE_VALUES or (sized_by_values and "output_size" not in options):
            self._device.wait("blocking download")
        elif name in _FROM_HOST_DATA and not any(map(on_device, tensors_in(arguments[-1]))):
            self._device.wait("blocking upload")

    def _check_indexing(self, tensor, index, value=None):
        parts = index if isinstance(index, tuple) else (index,)
        arrays = [part for part in parts if isinstance(part, list | np.ndarray) or getattr(part, "ndim", 0)]
        there = [torch.is_tensor(part) and on_device(part) for part in arrays]
        if any(there) and not on_device(tensor):
            raise RuntimeError("indices should be either on cpu or on the same device as the indexed tensor")
        if torch.is_tensor(value) and value.ndim and on_device(value) != on_device(tensor):
            if arrays:
                raise RuntimeError("Expected all tensors to be on the same device, in index_put")
            self._device.wait("blocking download" if on_device(value) else "blocking upload")
        if not all(there):
            self._device.wait("blocking upload")
        sizes_result = any(getattr(part, "dtype", None) is torch.bool for part in arrays)
        if sizes_result or any(torch.is_tensor(part) and not part.ndim and on_device(part) for part in parts):
            self._device.wait("blocking download")

    def _pin_memory(self, tensor):
        if on_device(tensor):
            raise RuntimeError("cannot pin a CUDA tensor")
        pinned = tensor.clone()
        pinned.untyped_storage().place = "pinned"
        return pinned

    def _cpu(self, tensor):
        return self._to(tensor, "cpu")

    def _cuda(self, tensor):
        return self._to(tensor, CUDA)

    def _to(self, tensor, *arguments, copy=False, **options):
        if arguments and torch.is_tensor(like := arguments[0]):
            arguments = CUDA if on_device(like) else "cpu", like.dtype
        place, dtype, non_blocking, _ = torch._C._nn._parse_to(*arguments, **options)
        there = on_device(tensor) if place is None else place.type == "cuda"
        moves = there != on_device(tensor)
        change = {"dtype": dtype or tensor.dtype, "copy": copy or moves}
        result = tensor.to(**change)
        if there:
            self._device.place(result)
        if moves:
            self._transfer(result, tensor, non_blocking)
        elif there and result is not tensor:
            self._device.ran(torch.Tensor.to, (tensor,), change, result)
        return result

    def _copy_(self, target, source, non_blocking=False):
        target.copy_(source)
        if on_device(target) != on_device(source):
            self._transfer(target, source, non_blocking)
        elif on_device(target):
            self._device.ran(torch.Tensor.copy_, (target, source), {}, None)
        return target

    def _transfer(self, target, source, non_blocking):
        """Only pinned memory is copied asynchronously. Until that is done, the host must leave it alone."""
        upload = on_device(target)
        if not (non_blocking and is_pinned(source if upload else target)):
            self._device.wait("blocking upload" if upload else "blocking download")
            return
        sent = source.clone()

        def check_source():
            if source.numpy().tobytes() != sent.numpy().tobytes():
                raise RuntimeError("pinned memory was overwritten before its upload had run")

        if upload:
            self._device.enqueue("upload", check_source)
        else:
            fill_with_junk(target)
            self._device.enqueue("download", lambda: target.copy_(sent))
