"""Loads and launches machine code through the CUDA driver."""

import ctypes
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import KernelError

_REMEMBERED = 4096  # launch configs and tensor maps; each takes longer to make than a small GEMM runs
_Pointers = ctypes.c_void_p * 3  # to a kernel's arguments


class Bindings:
    """A module of the package cuda-bindings, imported on first use: a machine with no GPU may lack it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        try:
            module = import_module(f"cuda.bindings.{self._name}")
        except ImportError as error:
            raise KernelError(f"it needs the package cuda-bindings ({error})") from error
        return vars(self).setdefault(name, getattr(module, name))


driver = Bindings("driver")


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise KernelError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


class _Context:
    """Makes a device current. Torch does not when it is not the default one, or in a new thread."""

    def __init__(self, device_index: int) -> None:
        _checked(driver.cuInit(0))
        self._handle = _checked(driver.cuDevicePrimaryCtxRetain(_checked(driver.cuDeviceGet(device_index))))

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == int(self._handle)

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        _checked(driver.cuCtxPopCurrent())


_context = cache(_Context)


class Function:
    """One kernel, loaded on one device. With `overlap`, it may start before the previous kernel ends."""

    def __init__(
        self,
        cubin: bytes,
        name: str,
        device_index: int,
        shared_bytes: int = 0,
        *,
        cluster: int = 1,
        overlap: bool = False,
    ) -> None:
        self._device_index, self._context, self.shared_bytes = device_index, _context(device_index), shared_bytes
        with self._context:
            module = _checked(driver.cuModuleLoadData(cubin))
            self._handle = _checked(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._handle, limit, shared_bytes))
            if shared_bytes:  # kernels share an SM only when they split its memory alike between L1 and shared
                carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                _checked(driver.cuFuncSetAttribute(self._handle, carveout, 100))
        self._attributes = _launch_attributes(cluster, overlap)

    def launch(self, grid: tuple[int, int], threads: int, shared_bytes: int, *arguments: int) -> None:
        """On the device's current torch stream. Each argument is given by its host address."""
        config = self._config(grid, threads, shared_bytes, torch._C._cuda_getCurrentRawStream(self._device_index))
        pointers = _Pointers(*arguments)
        call = config, self._handle, ctypes.addressof(pointers), 0
        if self._context.is_current():
            _checked(driver.cuLaunchKernelEx(*call))
        else:
            with self._context:
                _checked(driver.cuLaunchKernelEx(*call))

    @lru_cache(_REMEMBERED)  # noqa: B019 (functions are never unloaded)
    def _config(self, grid: tuple[int, int], threads: int, shared_bytes: int, stream: int) -> Any:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.sharedMemBytes, config.hStream = shared_bytes, stream
        config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        return config


def _launch_attributes(cluster: int, overlap: bool) -> list[Any]:
    attributes = []
    if overlap:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        attributes.append(attribute)
    return attributes


def addresses(*tensors: Tensor | None) -> list[int | None]:
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def structure(pointers: str, longs: str = "", ints: str = "", floats: str = "") -> type[ctypes.Structure]:
    """A kernel's argument: a struct with these fields, by kind and in this order."""
    kinds = (pointers, ctypes.c_void_p), (longs, ctypes.c_int64), (ints, ctypes.c_int), (floats, ctypes.c_float)
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


@lru_cache(_REMEMBERED)
def tensor_map(device_index: int, address: int, rows: int, columns: int, stride: int, box_rows: int) -> Any:
    """Describes a matrix of 16-bit values to the copy engine, for boxes of 128 bytes a row, swizzled."""
    with _context(device_index):
        return _checked(
            driver.cuTensorMapEncodeTiled(
                driver.CUtensorMapDataType.CU_TENSOR_MAP_DATA_TYPE_UINT16,
                2,
                address,
                [driver.cuuint64_t(columns), driver.cuuint64_t(rows)],
                [driver.cuuint64_t(stride * 2)],
                [driver.cuuint32_t(64), driver.cuuint32_t(box_rows)],
                [driver.cuuint32_t(1), driver.cuuint32_t(1)],
                driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                driver.CUtensorMapSwizzle.CU_TENSOR_MAP_SWIZZLE_128B,
                driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
                driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        )
