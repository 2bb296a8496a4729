"""All that needs a real GPU, in ten minutes and with no network: the tests, the race, and timings to train on.

    python benchmarks/gpu/day.py --pack 3.12   # beforehand: download wheels for that Python into .whl/
    python benchmarks/gpu/day.py               # on a machine that has torch and Triton

It installs nothing outside a temporary folder. Each stage has a deadline, and keeps what it has finished.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.metadata
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
WHEELS = ROOT / ".whl"
NEEDED = ("numpy", "lark", "optuna", "cloudpickle", "pytest", "pytest-xdist", "transformers>=5")
MOST_CARRIED = 64 << 20
# The share of the time by which each stage must be over.
COMPILED, RACED, RECORDED = 0.45, 0.75, 0.97


def pack(python: str) -> int:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    download = [
        "download",
        "--quiet",
        "--only-binary=:all:",
        f"--python-version={python}",
        f"--dest={WHEELS}",
    ]
    subprocess.run([sys.executable, "-m", "pip", *download, *platforms, *NEEDED], check=True)
    size = sum(path.stat().st_size for path in WHEELS.glob("*.whl"))
    print(f"{size / 2**20:.0f} MiB of wheels in {WHEELS}")
    return size > MOST_CARRIED


def install(site: Path) -> None:
    """The wheels that the machine lacks, and this checkout as a tree of links."""

    def is_missing(wheel: Path) -> bool:
        return not any(importlib.metadata.distributions(name=wheel.name.partition("-")[0]))

    if wheels := list(filter(is_missing, WHEELS.glob("*.whl"))):
        offline = ["install", "--quiet", "--no-index", "--no-deps", "--no-compile", f"--target={site}"]
        subprocess.run([sys.executable, "-m", "pip", *offline, *wheels], check=True)
    package, record = site / "tilewright", site / "tilewright-0.dist-info"
    package.mkdir()
    for path in (
        *(ROOT / "compiler").iterdir(),
        *(ROOT / x for x in ("ir", "passes", "costmodel", "autotune")),
    ):
        (package / path.name).symlink_to(path)
    record.mkdir()
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: tilewright\nVersion: 0\n")
    (record / "entry_points.txt").write_text(
        "[torch_dynamo_backends]\ntilewright = tilewright.backend:backend\n"
    )


def run_together(commands: Sequence[Sequence[object]], log: Path, deadline: float) -> list[str]:
    """How each ended: "done", "failed" or "out of time"."""
    with log.open("a") as file:
        settings = {"stdout": file, "stderr": file, "cwd": ROOT, "start_new_session": True}
        running = [
            subprocess.Popen([sys.executable, "-u", *map(str, command)], **settings) for command in commands
        ]
    endings = []
    try:
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(max(deadline - time.monotonic(), 0))
            endings.append({None: "out of time", 0: "done"}.get(process.returncode, "failed"))
    finally:
        for process in running:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return endings


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "--pack", metavar="PYTHON", help="only download the wheels, for this version of Python"
    )
    parser.add_argument("--out", type=Path, default=ROOT / "build" / "gpu-day")
    parser.add_argument("--seconds", type=float, default=570)
    parser.add_argument("--rehearse", action="store_true", help="with tiny sizes, in Triton's interpreter")
    arguments = parser.parse_args()
    if arguments.pack:
        return pack(arguments.pack)
    start, out = time.monotonic(), arguments.out.resolve()
    has_gpu = [sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if not arguments.rehearse and subprocess.run(has_gpu, check=False).returncode:
        parser.error("torch sees no GPU here; --rehearse needs none")
    out.mkdir(parents=True, exist_ok=True)
    (log := out / "log.txt").write_text("")

    def stage(share: float, *commands: Sequence[object]) -> list[str]:
        return run_together(commands, log, start + share * arguments.seconds)

    with tempfile.TemporaryDirectory() as folder:
        install(Path(folder))
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
        os.environ |= {"TILEWRIGHT_CACHE_DIR": f"{folder}/cache", "HF_HUB_OFFLINE": "1"}
        mode = ["--rehearse"] * arguments.rehearse
        marked = {path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in path.read_text()}
        files = sorted(marked | {*(ROOT / "tests" / "gpu_code").glob("test_*.py")})
        cores = len(os.sched_getaffinity(0))
        tests = [*files, "-m", "gpu", f"--numprocesses={max(cores // 3, 1)}"]
        # The first races only fill the caches of compiled code, side by side. Nothing runs beside the real one.
        warming = [[HERE / "race.py", f"--share={n}/{cores // 2}"] for n in range(cores // 2)]
        if arguments.rehearse:
            tests, warming = [ROOT / "tests" / "gpu_code" / "test_gpu_kernels.py", "-k", "pointwise"], []
        testing = [
            "-m",
            "pytest",
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            f"--junitxml={out}/tests.xml",
            *tests,
        ]
        endings = {
            "tests": stage(COMPILED, testing, *warming)[0],
            "race": stage(RACED, [HERE / "race.py", f"--out={out}/race.json", *mode])[0],
            "timings": stage(RECORDED, [HERE / "record.py", f"--out={out}/timings.csv", *mode])[0],
        }
    print(log.read_text()[-6000:], *(f"{name}: {ending}" for name, ending in endings.items()), sep="\n")
    print(f"Results are in {out}")
    return "failed" in endings.values() or endings["tests"] != "done"


if __name__ == "__main__":
    sys.exit(main())
