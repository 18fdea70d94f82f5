"""Triton's real CUDA driver class over libcuda.c, so that its launcher and kgen's can both be watched."""

import ctypes
import os
import subprocess
from pathlib import Path

from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver as nvidia
from triton.runtime import driver


class LaunchConfig(ctypes.Structure):
    _fields_ = [
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.POINTER(ctypes.c_int)),
        ("attribute_count", ctypes.c_uint),
    ]


OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.POINTER(ctypes.c_void_p))


class StandInDriver(nvidia.CudaDriver):
    stream = 7

    def __init__(self, folder):
        path = Path(folder, "libcuda.so.1")
        source = Path(__file__).with_name("libcuda.c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", path, source], check=True)
        os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
        self.library = ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)
        self.utils, self.launcher_cls = nvidia.CudaUtils(), nvidia.CudaLauncher
        driver.set_active(self)

    def watch(self, function):
        self._on_launch = OnLaunch(function)
        ctypes.c_void_p.in_dll(self.library, "on_launch").value = ctypes.cast(self._on_launch, ctypes.c_void_p).value

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return self.stream
