"""The GPU's schedule space, its cost model and `rank_matmul`."""

import functools
import random

import numpy as np
import pytest
import torch

from tilewright.costmodel import gpu, gpu_records, rank_matmul
from tilewright.costmodel.gpu_problems import attention_kernel, matmul_kernel
from tilewright.costmodel.records import RecordError
from tilewright.ir.dtypes import DType
from tilewright.ir.parser import parse
from tilewright.passes.gpu_space import gpu_space
from tilewright.passes.gpus import GPUS, gpu_named
from tilewright.passes.machine import gpu_machine

parsed = functools.cache(parse)


def config(m, n, k, warps=4, stages=3, **others):
    return {"block_m": m, "block_n": n, "block_k": k, "num_warps": warps, "num_stages": stages, **others}


SMALL, LARGE, SPILLING = config(32, 32, 32), config(128, 128, 32, group_m=8), config(256, 256, 32, warps=4)


@pytest.mark.parametrize("dtype", [torch.float16, "bf16"])
def test_large_tiles_win_on_large_products_and_small_ones_on_small(dtype):
    ranked = rank_matmul(4096, 4096, 4096, dtype, [SPILLING, SMALL, LARGE], "cuda:80")
    assert ranked[0] is LARGE and len(ranked) == 3
    assert rank_matmul(128, 128, 1024, dtype, iter([SPILLING, LARGE, SMALL]), "cuda:80") == [
        SMALL,
        LARGE,
        SPILLING,
    ]


@pytest.mark.parametrize("target", GPUS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
def test_what_can_not_run_comes_last(target, dtype):
    impossible = [
        config(256, 256, 256, stages=5),
        config(48, 64, 32),
        config(64, 64, 8),
        config(64, 64, 32, warps=64),
    ]
    assert rank_matmul(1000, 1000, 1000, dtype, [*impossible, SMALL], target) == [SMALL, *impossible]
    assert rank_matmul(1, 1, 1, dtype, [], target) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"m": 0}, "m must be a positive integer"),
        ({"k": 1.5}, "k must be a positive integer"),
        ({"dtype": torch.float64}, "unknown dtype"),
        ({"target": "H100"}, "not a GPU target"),
        ({"configs": [{"BLOCK_M": 64}]}, "a config is a dict of block_m"),
        ({"configs": [config(64, "64", 32)]}, "block_n must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(ValueError, match=message):
        rank_matmul(
            **{"m": 8, "n": 8, "k": 8, "dtype": "fp16", "configs": [SMALL], "target": "cuda:90"} | change
        )


@pytest.mark.parametrize("target", [*GPUS, "cuda:75", "cuda:120", "hip:gfx1100"])
def test_the_best_schedule_is_legal_and_is_not_expected_to_spill(target):
    machine = gpu_machine(target)
    for kernel in (
        matmul_kernel(4096, 4096, 4096, DType.bf16, True),
        attention_kernel(32, 4096, 128, DType.f16),
    ):
        chosen = gpu.best(kernel, machine)
        assert gpu_space(kernel, machine).is_legal(chosen)
        assert gpu.usage(kernel, machine, [chosen])[0].spills == 0


def test_a_long_product_with_few_results_is_split():
    assert gpu.best(matmul_kernel(16, 64, 1 << 16, DType.bf16, True), gpu_machine("cuda:90"))["split"] > 4


@pytest.fixture(scope="module")
def records():
    return gpu_records.read_compiled(gpu_records.SHIPPED)


def test_no_legal_schedule_has_outgrown_its_gpu(records):
    tight = [r for r in records if r.shared > gpu_named(r.target).shared_per_block]
    assert not any(
        gpu_space(parsed(r.kernel), gpu_machine(r.target, tf32=r.tf32)).is_legal(r.schedule) for r in tight
    )


def test_the_shipped_model_still_fits_the_features(records):
    """A change of the tile programs or of the features needs new records, or at least new training."""
    sample = random.Random(0).sample([r for r in records if "sum(k" in r.kernel], 60)
    usages = [
        gpu.usage(parsed(r.kernel), gpu_machine(r.target, tf32=r.tf32), [r.schedule])[0] for r in sample
    ]
    assert (
        np.median([abs(got.registers / r.registers - 1) for got, r in zip(usages, sample, strict=True)]) < 0.1
    )


def test_a_folder_without_usable_timings_is_named(tmp_path):
    from tilewright.costmodel.gpu_training import holds_gpu_data, read_races

    header = "group,run,gpu,kernel,dtype,m,n,k,block_m,block_n,block_k,num_warps,num_stages,time_ms"
    rows = [f"0,mine,NVIDIA A100,matmul,fp16,64,64,64,{block},32,32,4,2,0.{block}" for block in (16, 32)]
    assert not holds_gpu_data(tmp_path)
    (tmp_path / "Times.CSV").write_text("\ufeff" + "\r\n".join([header, *rows]))
    (race,) = read_races(tmp_path, gpu.shipped())
    assert holds_gpu_data(tmp_path) and race.score([2, 1]) == 0.5
    (tmp_path / "Times.CSV").write_text("\n".join([header, rows[0], rows[1].replace("0.32", "fast")]))
    with pytest.raises(RecordError, match=r"Times\.CSV: group 0"):
        read_races(tmp_path, gpu.shipped())
