"""Where candidates come from: Optuna's sampler, and small changes to the best schedule so far."""

from __future__ import annotations

import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import optuna
from optuna.distributions import BaseDistribution, IntDistribution
from optuna.trial import TrialState

from tilewright.passes.schedule import Schedule, Space

RANDOM_TRIALS = 4
MAX_CHANGES = 4


@contextmanager
def _quietly() -> Iterator[None]:
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        optuna.logging.set_verbosity(level)


class Proposer:
    """A space's choices ascend, so Optuna sees each as a position in its list, where near means alike."""

    def __init__(self, space: Space, seed: int) -> None:
        self._space, self._rng = space, random.Random(seed)
        self._free = [key for key, values in space.choices.items() if len(values) > 1]
        self._distributions: dict[str, BaseDistribution] = {
            key: IntDistribution(0, len(space.choices[key]) - 1) for key in self._free
        }
        self._asked: list[tuple[optuna.Trial, Schedule]] = []
        with _quietly():
            sampler = optuna.samplers.TPESampler(
                seed=seed, n_startup_trials=RANDOM_TRIALS, multivariate=True, constant_liar=False
            )
            self._study = optuna.create_study(direction="maximize", sampler=sampler)

    def ask(self, count: int) -> list[Schedule]:
        """Legal schedules from the sampler, which may be fewer than were asked for."""
        space = self._space
        with _quietly():
            for _ in range(count):
                trial = self._study.ask(self._distributions)
                chosen = {key: space.choices[key][position] for key, position in trial.params.items()}
                self._asked.append((trial, {**space.default, **chosen}))
        return [schedule for _, schedule in self._asked if space.is_legal(schedule)]

    def tell(self, schedule: Schedule, speed: float) -> None:
        """The result of a schedule from any source. The sampler's other open proposals are dropped."""
        mine = next((trial for trial, asked in self._asked if asked == schedule), None)
        with _quietly():
            if mine:
                self._study.tell(mine, speed)
            else:
                params = {key: self._space.choices[key].index(schedule[key]) for key in self._free}
                self._study.add_trial(
                    optuna.trial.create_trial(params=params, distributions=self._distributions, value=speed)
                )
            for trial, _ in self._asked:
                if trial is not mine:
                    self._study.tell(trial, state=TrialState.FAIL)
        self._asked.clear()

    def near(self, schedule: Schedule, count: int) -> list[Schedule]:
        """Legal schedules that differ from one in a few choices."""
        changed = (self._changed(schedule) for _ in range(count))
        return [candidate for candidate in changed if self._space.is_legal(candidate)]

    def _changed(self, schedule: Schedule) -> Schedule:
        rng, result = self._rng, dict(schedule)
        wanted = rng.choice((1, 1, 2, 2, 3))
        for done, key in enumerate(rng.sample(self._free, min(MAX_CHANGES, len(self._free)))):
            # Choices that a limit ties together can only move together.
            if done >= wanted and self._space.fits(result):
                break
            values = self._space.choices[key]
            here = values.index(schedule[key])
            others = [position for position in range(len(values)) if position != here]
            (position,) = rng.choices(others, [1 / abs(other - here) for other in others])
            result[key] = values[position]
        return result
