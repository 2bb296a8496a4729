"""The command for a machine with a GPU, rehearsed in the interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tilewright.costmodel import gpu

DAY = Path(__file__).parents[2] / "benchmarks" / "gpu" / "day.py"


@pytest.mark.slow
def test_the_rehearsal_tests_races_and_records(tmp_path):
    pytest.importorskip("triton")
    from tilewright.costmodel.gpu_training import read_races

    command = [sys.executable, DAY, "--rehearse", "--seconds=3000", "--out", tmp_path]
    finished = subprocess.run(command, capture_output=True, text=True, check=False)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert "1 passed" in finished.stdout
    (race,) = json.loads((tmp_path / "race.json").read_text())["races"].values()
    assert len(race) == 3 and all(0 < result["error"] < 0.02 for result in race.values())
    assert [(x.kind, len(x.seconds)) for x in read_races(tmp_path, gpu.shipped())] == [
        ("matmul", 3),
        ("attention", 3),
    ]
