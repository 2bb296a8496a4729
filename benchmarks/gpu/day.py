"""All that needs a real GPU, in ten minutes and with no network: the tests, the race, and timings to train on.

    python benchmarks/gpu/day.py --pack 3.12         # beforehand: download wheels for that Python into .whl/
    python benchmarks/gpu/day.py                     # on a machine that has torch and Triton
    python benchmarks/gpu/day.py race --only ResNet  # one stage, and of that one workload

It installs nothing outside a temporary folder. A crash or a hang loses only its own row, and every result is on disk
as it ends. A later run into the same folder replaces only the rows that it runs.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import json
import os
import resource
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jobs import GRACE, Job, Row, run_jobs

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
WHEELS = ROOT / ".whl"
NEEDED = (
    "numpy",
    "lark",
    "optuna",
    "cmaes",
    "cloudpickle",
    "webencodings",
    "xgboost-cpu",
    "expecttest",
    "hypothesis",
    "pytest",
    "pytest-xdist",
    "transformers>=5",
)
MOST_CARRIED = 64 << 20
VERSION = 2
SHARES = {
    "tests": 5,
    "race": 9,
    "timings": 4,
}  # of the time. What a stage does not use goes to the later ones.
UNFINISHED = ("out of time", "not started")
REHEARSED_TEST = "tests/gpu_code/test_gpu_kernels.py::test_kernel_matches_eager[cpu-pointwise]"


def pack(python: str, present: list[str]) -> int:
    platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    download = [
        "download",
        "--quiet",
        "--only-binary=:all:",
        f"--python-version={python}",
        f"--dest={WHEELS}",
    ]
    wanted = [x for x in NEEDED if x.partition(">")[0] not in present]
    subprocess.run([sys.executable, "-m", "pip", *download, *platforms, *wanted], check=True)
    for path in (path for name in present for path in WHEELS.glob(f"{name.replace('-', '_')}-*.whl")):
        path.unlink()
    listed = subprocess.check_output(
        ["git", "ls-files", "-z", "-co", "--exclude-standard"], cwd=ROOT, text=True
    )
    files = {*WHEELS.glob("*.whl"), *(ROOT / name for name in listed.split("\0"))}
    size = sum(path.stat().st_size for path in files if path.is_file())
    print(
        f"The checkout and the wheels in {WHEELS} have {size / 2**20:.0f} MiB, of {MOST_CARRIED >> 20} at most"
    )
    return size > MOST_CARRIED


def install(site: Path) -> None:
    """Puts into `site` the wheels that the machine lacks, and this checkout as a tree of links."""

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


def jobs_of(stage: str, arguments: argparse.Namespace) -> list[Job]:
    """The chosen jobs of a stage, with the most telling first."""
    import problems
    import rehearsal
    import workloads

    def is_chosen(name: str) -> bool:
        return not arguments.only or any(text in name for text in arguments.only)

    if stage == "tests":
        tests = [*filter(is_chosen, [REHEARSED_TEST] if arguments.rehearse else gpu_test_files())]
        tests += (text for text in arguments.only if "::" in text and text not in tests)
        options = [
            "-q",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-p",
            "pytest_rows",
            "--continue-on-collection-errors",
        ]
        options += ["-m", "" if arguments.rehearse else "gpu", f"--test-limit={arguments.limit / 2}"]
        options += ["--maxschedchunk=1"]  # or one worker gets a whole run of slow tests
        workers = 1 if arguments.rehearse else arguments.jobs
        command = [sys.executable, "-m", "pytest", *options, f"--numprocesses={workers}", *tests]
        return [Job(" ".join(["pytest", *(tests if arguments.only else ())]), command)] if tests else []
    if stage == "race":
        rehearsed = (*rehearsal.FAULTY * arguments.faults, *rehearsal.WORKLOADS)
        listed = rehearsed if arguments.rehearse else workloads.WORKLOADS
        command = [sys.executable, HERE / "race.py", *["--max-autotune"] * arguments.max_autotune]
        command += (f"--skip={text}" for text in arguments.skip)
    else:
        listed = rehearsal.PROBLEMS if arguments.rehearse else problems.PROBLEMS
        schedules = arguments.schedules or (2 if arguments.rehearse else 24)
        command = [sys.executable, HERE / "record.py", f"--out={arguments.out}", f"--schedules={schedules}"]
    command += ["--rehearse"] * arguments.rehearse
    return [Job(x.name, [*command, x.name], arguments.limit) for x in listed if is_chosen(x.name)]


def gpu_test_files() -> list[str]:
    marked = {path for path in (ROOT / "tests").rglob("test_*.py") if "mark.gpu" in path.read_text()}
    return sorted(
        str(x.relative_to(ROOT)) for x in marked | {*(ROOT / "tests" / "gpu_code").glob("test_*.py")}
    )


class Results:
    """A stage's JSON file, which is whole at any moment."""

    def __init__(self, path: Path, setting: dict[str, Any]) -> None:
        self.path, self.header = path, {"version": VERSION, **setting}
        earlier = json.loads(path.read_text()) if path.exists() else {}
        self.earlier = earlier["rows"] if earlier.items() >= self.header.items() else {}
        self.rows: dict[str, Row] = {}

    def save(self, name: str, row: Row) -> None:
        self.rows[name] = row
        new = {
            x: own for x, own in self.rows.items() if own["ending"] != "not started" or x not in self.earlier
        }
        draft = self.path.with_suffix(".tmp")
        draft.write_text(json.dumps(self.header | {"rows": self.earlier | new}, indent=1))
        draft.replace(self.path)
        if row["ending"] != "running":
            print(*summary(name, row), sep="\n", flush=True)


def summary(name: str, row: Row) -> Iterator[str]:
    results = row["results"]
    figures = [f"{who} {x['ms']:.3f} ms" for who, x in results.items() if "ms" in x]
    figures += (
        f"{n} {x}" for x, n in Counter(x["outcome"] for x in results.values() if "outcome" in x).items()
    )
    place = f" at {row['doing']}" if "doing" in row else ""
    yield "; ".join([f"{name}: {row['ending']}{place}", *figures])
    faults = [(who, x["fault"]) for who, x in results.items() if "fault" in x]
    if row["ending"] == "failed" and not faults:
        faults = [("its output ends", row["output"] or "with nothing")]
    yield from (f"    {who}: {text.strip().splitlines()[-1][:200]}" for who, text in faults[:20])


def parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("stages", nargs="*", metavar="STAGE", help=f"{', '.join(SHARES)}; by default all")
    add(
        "--only",
        nargs="+",
        default=[],
        metavar="TEXT",
        help="the workloads, kernels and test files whose names hold one of these; or tests, as FILE::NAME",
    )
    add("--list", action="store_true", help="only print the names of the jobs")
    add("--out", type=Path, default=ROOT / "build" / "gpu-day")
    add("--seconds", type=float, default=570, help="for the whole run (570)")
    add("--limit", type=float, default=300, help="seconds for one workload or kernel (300); a test gets half")
    add("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16), help="processes at a time")
    add("--max-autotune", action="store_true", help="also race that mode of Inductor, which takes minutes")
    add("--skip", nargs="+", default=[], metavar="TEXT", help="contenders whose names hold one of these")
    add("--schedules", type=int, help="to time of each kernel (24)")
    add("--rehearse", action="store_true", help="with tiny sizes, in Triton's interpreter")
    add("--faults", action="store_true", help="rehearse with a workload that crashes and one that hangs")
    add("--pack", metavar="PYTHON", help="only download the wheels, for this version of Python")
    add("--present", nargs="+", default=[], metavar="PACKAGE", help="for --pack: those that the machine has")
    return parser


def main() -> int:
    start, arguments, refuse = time.monotonic(), parser().parse_args(), parser().error
    if arguments.pack:
        return pack(arguments.pack, arguments.present)
    if unknown := [stage for stage in arguments.stages if stage not in SHARES]:
        refuse(f"there is no stage {unknown[0]!r}, only {', '.join(SHARES)}")
    if arguments.faults and not arguments.rehearse:
        refuse("--faults needs --rehearse")
    if min(arguments.jobs, arguments.seconds, arguments.limit) <= 0:
        refuse("--jobs, --seconds and --limit must be positive")
    arguments.out = out = arguments.out.resolve()
    stages = {x: jobs for x in arguments.stages or SHARES if (jobs := jobs_of(x, arguments))}
    if not stages:
        refuse("--only matches nothing; --list gives the names")
    if arguments.list:
        print(*(f"{stage}: {job.name}" for stage, jobs in stages.items() for job in jobs), sep="\n")
        return 0

    import torch
    import triton

    if not arguments.rehearse and not torch.cuda.is_available():
        refuse("torch sees no GPU here; --rehearse needs none")
    setting = {"gpu": "interpreter" if arguments.rehearse else torch.cuda.get_device_name()}
    setting |= {"torch": torch.__version__, "triton": triton.__version__}
    out.mkdir(parents=True, exist_ok=True)
    os.chdir(ROOT)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # dumping a CUDA process takes minutes
    end, has_failed = start + arguments.seconds - 3 * GRACE, False
    with tempfile.TemporaryDirectory() as folder, (out / "log.txt").open("a") as log:
        install(Path(folder))
        paths = filter(None, [folder, str(HERE), os.environ.get("PYTHONPATH")])
        os.environ |= {"PYTHONPATH": os.pathsep.join(paths), "TILEWRIGHT_CACHE_DIR": f"{folder}/cache"}
        os.environ |= {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
        for place, (stage, jobs) in enumerate(stages.items()):
            now, share = time.monotonic(), SHARES[stage] / sum(map(SHARES.get, list(stages)[place:]))
            print(f"{stage}, at {now - start:.0f} s, for up to {share * (end - now):.0f} s", flush=True)
            os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = str(max(arguments.jobs // len(jobs), 4))
            results = Results(out / f"{stage}.json", setting)
            run_jobs(jobs, arguments.jobs, now + share * (end - now), results.save, log)
            # Every test must run. Of the rest, whatever fits the time is welcome.
            accepted = ("done",) if stage == "tests" else ("done", *UNFINISHED)
            for row in results.rows.values():
                has_failed |= row["ending"] not in accepted or any(
                    "fault" in x for x in row["results"].values()
                )
    print(f"Results are in {out}")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
