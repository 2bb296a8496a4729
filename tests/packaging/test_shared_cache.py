"""Many processes compile into one cache, and some are killed as they write."""

import os
import subprocess
import sys
import time

import torch

import tilewright

PROGRAM = """
tilewright 1 program
symbol rows in [1, inf] hint 16
input x: f32[rows, 64]
input w: f32[64, {columns}]
def y: f32[rows, {columns}] for m < rows, n < {columns} {{ y[m, n] = tanh(sum(k < 64: x[m, k] * w[k, n])) }}
return y
"""
WIDTHS = (24, 40)


def test_survivors_are_right_and_the_cache_is_still_usable(tmp_path):
    cache = tmp_path / "cache"
    environment = os.environ | {"TILEWRIGHT_CACHE_DIR": str(cache)}
    for width in WIDTHS:
        (tmp_path / f"{width}.tile").write_text(PROGRAM.format(columns=width))

    def start(number):
        arguments = ["compile", f"{WIDTHS[number % 2]}.tile", "-o", f"{number}.tw"]
        return subprocess.Popen(
            [sys.executable, "-m", "tilewright", *arguments], cwd=tmp_path, env=environment
        )

    processes = [start(number) for number in range(8)]
    for victim, entries in zip(processes[:3], (1, 5, 10), strict=True):
        while len(list(cache.glob("compiled/*"))) < entries and victim.poll() is None:
            time.sleep(0.01)
        victim.kill()
    codes = [process.wait() for process in processes]
    assert -9 in codes[:3]
    assert codes[3:] == [0] * 5
    assert [start(number).wait() for number in (8, 9)] == [0, 0]
    for number in range(3, 10):
        x, w = torch.randn(7, 64), torch.randn(64, WIDTHS[number % 2]) / 8
        torch.testing.assert_close(tilewright.load(tmp_path / f"{number}.tw")(x, w), (x @ w).tanh())
