"""Prunes the configs of a hand-written Triton matmul with Tilewright's cost model.

`triton.autotune` then compiles and times 5 configs for each shape, not 288. With no GPU, this prints the five.
"""

import itertools

import torch
import triton
import triton.language as tl

from tilewright.costmodel import rank_matmul

KEPT = 5
CONFIGS = [
    triton.Config({"block_m": m, "block_n": n, "block_k": k}, num_warps=warps, num_stages=stages)
    for m, n, k, warps, stages in itertools.product(
        *[(32, 64, 128, 256)] * 2, (32, 64, 128), (4, 8), (2, 3, 4)
    )
]


def best_configs(m: int, n: int, k: int, dtype: torch.dtype, configs: list, target: str) -> list:
    # Keys that the model does not know come back untouched, so each dict can carry its Config.
    described = [{**config.all_kwargs(), "config": config} for config in configs]
    return [entry["config"] for entry in rank_matmul(m, n, k, dtype, described, target)[:KEPT]]


def prune(configs: list, arguments: dict, **_: object) -> list:
    gpu = triton.runtime.driver.active.get_current_target()
    sizes = (arguments[name] for name in "MNK")
    return best_configs(*sizes, arguments["a_ptr"].dtype, configs, f"{gpu.backend}:{gpu.arch}")


@triton.jit
def matmul(
    a_ptr, b_ptr, out_ptr, M, N, K, block_m: tl.constexpr, block_n: tl.constexpr, block_k: tl.constexpr
):
    m = (tl.program_id(0) * block_m + tl.arange(0, block_m))[:, None]
    n = (tl.program_id(1) * block_n + tl.arange(0, block_n))[None, :]
    total = tl.zeros((block_m, block_n), tl.float32)
    for first in range(0, K, block_k):
        k = first + tl.arange(0, block_k)
        a = tl.load(a_ptr + m * K + k[None, :], mask=(m < M) & (k[None, :] < K), other=0.0)
        b = tl.load(b_ptr + k[:, None] * N + n, mask=(k[:, None] < K) & (n < N), other=0.0)
        total = tl.dot(a, b, total)
    tl.store(out_ptr + m * N + n, total.to(out_ptr.dtype.element_ty), mask=(m < M) & (n < N))


def main(size: int = 4096) -> None:
    if not torch.cuda.is_available():
        print(*best_configs(size, size, size, torch.float16, CONFIGS, "cuda:90"), sep="\n")
        return
    tuned = triton.autotune(CONFIGS, key=["M", "N", "K"], prune_configs_by={"early_config_prune": prune})(
        matmul
    )
    a, b, out = torch.randn(3, size, size, dtype=torch.float16, device="cuda")
    tuned[lambda x: (triton.cdiv(size, x["block_m"]), triton.cdiv(size, x["block_n"]))](
        a, b, out, size, size, size
    )
    print(f"{tuned.best_config}\nrelative error {(out - a @ b).float().norm() / (a @ b).float().norm():.1e}")


if __name__ == "__main__":
    main()
