"""A stand-in for an H100: kernels are really compiled, and their launches are only noted."""

from types import SimpleNamespace

import pytest
from triton.backends.compiler import GPUTarget

from kgen.runtime.compiler import CompileOnlyDriver


class RecordingDriver(CompileOnlyDriver):
    def __init__(self):
        super().__init__(GPUTarget("cuda", 90, 32))
        self.launches = []

    def get_device_properties(self, device):
        return {"max_shared_mem": 232448, "multiprocessor_count": 132}

    def load_binary(self, name, binary, shared, device):
        return object(), object(), 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        def launch(x, y, z, stream, function, packed, launch_metadata, enter_hook, exit_hook, *values):
            self.launches.append(
                SimpleNamespace(grid=(x, y, z), function=function, values=values, name=metadata.name, hook=enter_hook)
            )

        return launch


DRIVER = RecordingDriver()
DRIVER.activate()


@pytest.fixture
def launches():
    DRIVER.launches.clear()
    return DRIVER.launches
