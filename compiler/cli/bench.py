"""`tilewright bench`."""

from __future__ import annotations

import time
from typing import TYPE_CHECKING, Annotated, Any

import typer

from tilewright.cli.common import JsonFlag, Result, WrongUse, guarded, table, warn
from tilewright.cli.flags import Flags, ModelOrBundle, subject_of, with_flags
from tilewright.cli.progress import stage
from tilewright.support.units import duration, scaled

if TYPE_CHECKING:
    from tilewright.bench.contenders import Subject
    from tilewright.bench.profile import Profile
    from tilewright.bench.race import Timing

OURS = "tilewright"
BUSY = 0.1  # of the time, which threads may spend waiting for a core


@guarded
@with_flags
def command(
    file: ModelOrBundle,
    flags: Flags,
    inductor: Annotated[
        bool, typer.Option(help="Race Inductor too. On a CPU it needs a C++ compiler.")
    ] = True,
    as_json: JsonFlag = False,
) -> Result:
    """Race eager, Inductor and Tilewright, and time each kernel.

    Each kernel is set against the speed-of-light bound, from this machine's measured peaks. A bundle or a .tile
    file has no eager form, so it is timed alone.

    \b
    Examples:
      tilewright bench sentence-transformers/all-MiniLM-L6-v2 --size batch=8
      tilewright bench model.py --tune search --json
      tilewright bench minilm.tw
    """
    subject, profile = subject_of(file, flags)

    import torch

    from tilewright.driver.engines import thread_count

    if not profile.can_be_timed:
        target = profile.build["target"]
        raise WrongUse(f"{target} can't be timed on this machine; `tilewright explain` shows its kernels")
    with torch.no_grad():
        times, notes = _race(subject, profile, inductor)
    with stage("Measuring the peaks and each kernel"):
        profile.measure(subject.leaves(profile.engine.device))
    for note in notes:
        warn(note)
    data = _figures(profile, times) | {"threads": thread_count(), "notes": notes}
    return Result(data, *_shown(data))


def _race(subject: Subject, profile: Profile, inductor: bool) -> tuple[dict[str, Timing], list[str]]:
    from tilewright.bench.race import time_in_turns
    from tilewright.measure.timing import seconds_waited

    device, contenders, notes = profile.engine.device, {}, []
    if subject.has_peers:
        contenders["eager"] = subject.eager(device)
        if profile.build["formats"]:
            notes.append("the peers compute with the original weights")
    if subject.has_peers and inductor:
        try:
            with stage("Compiling with Inductor"):
                contenders["inductor"] = subject.inductor(device)
        except RuntimeError as error:
            notes.append(f"{error}, so it is not in the race")
    contenders[OURS] = subject.ours(device)
    with stage("Racing"):
        for run in contenders.values():
            run()
        start, waited = time.perf_counter(), seconds_waited()
        times = time_in_turns(contenders)
        if seconds_waited() - waited > BUSY * (time.perf_counter() - start):
            notes.append("other work held up the timed calls, so these figures are not reliable")
    return times, notes


def _figures(profile: Profile, times: dict[str, Timing]) -> dict[str, Any]:
    assert profile.peaks and profile.least_seconds is not None
    ours, bound = times[OURS].seconds, profile.least_seconds
    peer = min((name for name in times if name != OURS), key=lambda name: times[name].seconds, default=None)
    gap = times[peer].seconds - bound if peer else 0
    return {
        "name": profile.bundle.contents.manifest["name"],
        "target": profile.build["target"],
        "sizes": profile.sizes,
        "error": profile.build["check"]["error"],
        "race": {name: {**vars(x), "speedup": x.seconds / ours} for name, x in times.items()},
        "peaks": {"flops_per_second": profile.peaks.flops, "bytes_per_second": profile.peaks.bandwidths},
        "bound_seconds": bound,
        "share_of_bound": bound / ours,
        "best_peer": peer,
        "gap_closed": (gap + bound - ours) / gap if gap > 0 else None,
        "kernels": [group.figures() for group in profile.groups()],
    }


def _shown(data: dict[str, Any]) -> list[Any]:
    total = sum(x["calls"] * x["seconds"] for x in data["kernels"])

    def kernel_row(x: dict[str, Any]) -> list[object]:
        times = x["calls"], duration(x["seconds"]), f"{x['calls'] * x['seconds'] / total:.0%}"
        speeds = scaled(x["flops_per_second"], "FLOP/s"), scaled(x["bytes_per_second"], "B/s")
        return [f"{x['name'][:32]} {x['module']}", *times, *speeds, f"{x['share_of_bound']:.0%}"]

    headings = ["kernel", ">calls", ">time of one", ">of all time", ">arithmetic", ">traffic", ">of bound"]
    race = [
        (name, duration(x["seconds"]), f"{x['spread']:.1%}", f"{x['speedup']:.2f}x")
        for name, x in data["race"].items()
    ]
    rates = data["peaks"]["bytes_per_second"].values()
    sizes = "".join(f", {name} = {size}" for name, size in data["sizes"].items())
    lines = [
        f"Peaks: {scaled(data['peaks']['flops_per_second'], 'FLOP/s')};"
        f" {scaled(max(rates), 'B/s')} from cache, {scaled(min(rates), 'B/s')} from memory",
        f"Speed-of-light bound: {duration(data['bound_seconds'])}, of which Tilewright reaches"
        f" {data['share_of_bound']:.0%}",
    ]
    if data["gap_closed"] is not None:
        lines.append(
            f"Gap closed between the best peer ({data['best_peer']}) and the bound: {data['gap_closed']:.0%}"
        )
    return [
        f"{data['name']} on {data['target']}, {data['threads']} threads{sizes}\n",
        table(headings, map(kernel_row, data["kernels"])),
        "",
        table(["", ">median", ">spread", ">Tilewright is faster by"], race),
        "",
        *lines,
    ]
