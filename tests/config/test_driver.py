import ctypes
import sys
from pathlib import Path

from vllm_harness.inside.engine.driver import driver_symbols, shared_library


def test_the_stand_in_loads_with_no_compiler_and_has_no_device(tmp_path):
    path = tmp_path / "driver.so"
    path.write_bytes(shared_library([b"cuInit", b"cuMemMap", b"cuGetErrorString"]))
    library = ctypes.CDLL(str(path))
    assert library.cuInit(0) == library.cuMemMap() == library.cuGetErrorString() == 100
    assert not hasattr(library, "cuLaunchKernel")


def test_symbols_are_read_off_the_targets_extensions(pinned_target):
    assert b"cuMemMap" in set(driver_symbols(pinned_target.package / "cumem_allocator.abi3.so"))
    assert not set(driver_symbols(Path(sys.executable)))
