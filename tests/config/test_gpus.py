"""The names and sizes of GPUs, as people type them."""

import pytest

from vllm_harness.strategies.gpus import GPUS, find_gpu, parse_memory


@pytest.mark.parametrize("gpu", GPUS.values())
def test_a_gpu_is_found_by_its_drivers_name_and_cuda_has_a_little_less_memory(gpu):
    assert find_gpu(gpu.device_name) == find_gpu(gpu.name.lower()) == gpu
    assert 0 <= gpu.memory_mib - gpu.cuda_memory_mib < 1024


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("RTX 4090", "RTX4090"),
        ("4090", "RTX4090"),
        ("GeForce RTX-3090", "RTX3090"),
        ("A100 40GB", "A100-40GB"),
        ("a100-80gb", "A100"),
        ("H200 SXM", "H200"),
        ("DGX Spark", "GB10"),
        ("sm_89", "L40S"),
        ("sm103", "B300"),
    ],
)
def test_a_name_as_it_is_typed(typed, name):
    assert find_gpu(typed).name == name


@pytest.mark.parametrize("name", ["MI300X", "AMD Instinct MI355X", "gfx942", "Radeon RX 7900 XTX"])
def test_amd_is_out_of_scope(name):
    with pytest.raises(ValueError, match="AMD GPU, and those are out of scope"):
        find_gpu(name)


def test_sizes():
    assert set(map(parse_memory, ["24GiB", "24 GB", "24g", "24", "24576MiB"])) == {24576}
    for text in ("", "0", "-3GB", "lots", "24576", "24MB"):
        with pytest.raises(ValueError, match="write it like 24GiB"):
            parse_memory(text)
