"""Loads and launches machine code through the CUDA driver."""

import ctypes
from functools import cache, lru_cache
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from quantplug.errors import KernelError

# Launch configs and tensor maps are cached, because each takes longer to make than a small GEMM takes to run.
_CACHE_SIZE = 4096
_Pointers = ctypes.c_void_p * 3  # the addresses of a kernel's arguments, of which there are at most three


class Bindings:
    """A module of the package cuda-bindings, imported on first use: a machine with no GPU may lack it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        try:
            module = import_module(f"cuda.bindings.{self._name}")
        except ImportError as error:
            raise KernelError(f"it needs the package cuda-bindings ({error})") from error
        # Once the name is stored on the instance, later lookups bypass this method.
        return vars(self).setdefault(name, getattr(module, name))


driver = Bindings("driver")


def _checked(result: tuple[Any, ...]) -> Any:
    """Return the value in a driver call's `(status, value)`, if it has one. Raise KernelError if the call failed."""
    if result[0]:
        raise KernelError(f"the CUDA driver reports {result[0].name}")
    return result[1] if len(result) > 1 else None


class _Context:
    """Makes a device's primary context current. Torch may not have, in a new thread or for a non-default device."""

    def __init__(self, device_index: int) -> None:
        _checked(driver.cuInit(0))
        device = _checked(driver.cuDeviceGet(device_index))
        self._handle = _checked(driver.cuDevicePrimaryCtxRetain(device))

    def is_current(self) -> bool:
        return int(driver.cuCtxGetCurrent()[1]) == int(self._handle)

    def __enter__(self) -> None:
        _checked(driver.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        _checked(driver.cuCtxPopCurrent())


_context = cache(_Context)


class Function:
    """One kernel, loaded on one device.

    `shared_bytes` is the most dynamic shared memory that a launch may ask for, and `cluster` is the number of blocks
    in a cluster. With `overlap`, the kernel may start before the previous one ends (programmatic dependent launch).
    """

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
        self.shared_bytes = shared_bytes
        self._device_index = device_index
        self._context = _context(device_index)
        with self._context:
            module = _checked(driver.cuModuleLoadData(cubin))
            self._handle = _checked(driver.cuModuleGetFunction(module, name.encode()))
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            _checked(driver.cuFuncSetAttribute(self._handle, limit, shared_bytes))
            if shared_bytes:  # Kernels share an SM only if they split its memory alike between L1 and shared memory.
                carveout = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
                _checked(driver.cuFuncSetAttribute(self._handle, carveout, 100))
        self._attributes = _launch_attributes(cluster, overlap)

    def launch(self, grid: tuple[int, int], threads: int, shared_bytes: int, *arguments: int) -> None:
        """Launch the kernel on the device's current torch stream. Each argument is given by its host address."""
        stream = torch._C._cuda_getCurrentRawStream(self._device_index)
        config = self._config(grid, threads, shared_bytes, stream)
        pointers = _Pointers(*arguments)
        call = config, self._handle, ctypes.addressof(pointers), 0
        if self._context.is_current():
            _checked(driver.cuLaunchKernelEx(*call))
        else:
            with self._context:
                _checked(driver.cuLaunchKernelEx(*call))

    def resident_clusters(self, cluster: int, threads: int) -> int:
        """Return how many clusters of this many blocks can run at once. Under MPS, that may be none."""
        attributes = _launch_attributes(cluster, overlap=False)
        config = _launch_config((cluster, 1), threads, self.shared_bytes, 0, attributes)
        with self._context:
            return _checked(driver.cuOccupancyMaxActiveClusters(self._handle, config))

    @lru_cache(_CACHE_SIZE)  # noqa: B019 (functions are never unloaded)
    def _config(self, grid: tuple[int, int], threads: int, shared_bytes: int, stream: int) -> Any:
        """Return the driver's launch configuration. It is cached, to keep launches cheap."""
        return _launch_config(grid, threads, shared_bytes, stream, self._attributes)


def _launch_config(grid: tuple[int, int], threads: int, shared_bytes: int, stream: int, attributes: list[Any]) -> Any:
    """Return a new launch configuration for the driver."""
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = *grid, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes = shared_bytes
    config.hStream = stream
    config.attrs = attributes
    config.numAttrs = len(attributes)
    return config


def _launch_attributes(cluster: int, overlap: bool) -> list[Any]:
    """Return the driver's attributes for programmatic dependent launch and for clusters, where they are asked for."""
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
    """Return the device address of each tensor. None stays None, which ctypes passes as a null pointer."""
    return [None if tensor is None else tensor.data_ptr() for tensor in tensors]


def structure(pointers: str, longs: str = "", ints: str = "", floats: str = "") -> type[ctypes.Structure]:
    """Define the struct that a kernel takes. Each argument names the fields of one C type, separated by spaces."""
    kinds = (pointers, ctypes.c_void_p), (longs, ctypes.c_int64), (ints, ctypes.c_int), (floats, ctypes.c_float)
    fields = [(name, kind) for names, kind in kinds for name in names.split()]
    return type("Arguments", (ctypes.Structure,), {"_fields_": fields})


@lru_cache(_CACHE_SIZE)
def tensor_map(device_index: int, address: int, rows: int, columns: int, stride: int, box_rows: int) -> Any:
    """Return the TMA descriptor of a matrix of 16-bit values, for swizzled boxes of `box_rows` rows by 128 bytes."""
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
