"""The search of one kernel's space: propose, rank, measure, and confirm before anything wins."""

from __future__ import annotations

import logging
import math
import random
import statistics
from functools import partial

from tilewright.autotune.measure import Measure, Rejected
from tilewright.autotune.proposals import Proposer
from tilewright.costmodel.features import Analysis
from tilewright.costmodel.model import CostModel
from tilewright.ir.program import Kernel
from tilewright.passes.schedule import Schedule

MIN_GAIN = 1.02  # less is within the noise of a timing
PATIENCE = 32  # trials with no new winner
CURIOSITY = 0.05  # what an untried value adds to a predicted score
HOPELESS = 3  # times the incumbent's analytic estimate
SAMPLED, NEARBY = 4, 48  # candidates that are ranked for one trial
SAMPLER_TURN = 3  # one trial in so many goes to the sampler, which can leave a local optimum

log = logging.getLogger("tilewright")


class KernelSearch:
    """Each step makes one measurement."""

    def __init__(
        self, kernel: Kernel, analysis: Analysis, incumbent: Schedule, seconds: float, model: CostModel
    ) -> None:
        self.kernel, self.best = kernel, incumbent
        # Times are kept on the scale of the first, through ratios, because a machine's speed drifts.
        self.first_seconds = self.seconds = seconds
        self.trials = 0
        self._analysis, self._model = analysis, model
        self._proposer, self._rng = Proposer(analysis.space, seed=0), random.Random(0)
        self._tried = [incumbent]
        self._challenger: tuple[Schedule, float] | None = None
        self._last_win = 0
        self._exhausted = False
        self._record(incumbent, seconds)

    @property
    def is_finished(self) -> bool:
        return self._exhausted or self.trials - self._last_win >= PATIENCE

    @property
    def is_confirming(self) -> bool:
        return self._challenger is not None

    def propose(self) -> Schedule | None:
        """What to measure next."""
        if self._challenger:
            return self._challenger[0]
        sources = [partial(self._proposer.near, self.best, NEARBY), partial(self._proposer.ask, SAMPLED)]
        for source in sources[::-1] if self.trials % SAMPLER_TURN == SAMPLER_TURN - 1 else sources:
            if candidates := self._worth_trying(source()):
                return self._most_promising(candidates)
        self._exhausted = True
        return None

    def step(self, candidate: Schedule, measure: Measure) -> None:
        """If the machine is busy, this raises and nothing is learnt."""
        try:
            incumbent_seconds, seconds = measure(self.kernel, [self.best, candidate])
            gain = incumbent_seconds / seconds
        except Rejected as reason:
            log.debug("skipped the schedule %s: %s", candidate, reason)
            gain = 0
        if gain >= MIN_GAIN and not self._challenger:
            self._challenger = (candidate, gain)
            return
        if self._challenger:
            gain, self._challenger = min(gain, self._challenger[1]), None
        self.trials += 1
        self._tried.append(candidate)
        self._record(candidate, self.seconds / gain if gain else math.inf)
        if gain >= MIN_GAIN:
            self.best, self.seconds, self._last_win = candidate, self.seconds / gain, self.trials

    def _record(self, schedule: Schedule, seconds: float) -> None:
        self._proposer.tell(schedule, self.first_seconds / seconds)
        self._model.observe(self.kernel, self._analysis.features(schedule), seconds)

    def _worth_trying(self, candidates: list[Schedule]) -> list[Schedule]:
        """A measurement can't be interrupted, so one of a very slow schedule would swallow the budget."""
        limit = HOPELESS * self._analysis.seconds(self.best)
        return [c for c in candidates if c not in self._tried and self._analysis.seconds(c) <= limit]

    def _most_promising(self, candidates: list[Schedule]) -> Schedule:
        if self._model.is_ready:
            predicted = self._model.scores([self._analysis.features(c) for c in candidates])
            scores = [p + CURIOSITY * self._novelty(c) for p, c in zip(predicted, candidates, strict=True)]
        else:
            scores = [self._rng.uniform(1, 1.3) / self._analysis.seconds(c) for c in candidates]
        return candidates[scores.index(max(scores))]

    def _novelty(self, candidate: Schedule) -> float:
        """Up to 1, when no value that it changes has been tried. The model knows nothing of those."""
        changed = [(key, value) for key, value in candidate.items() if value != self.best[key]]
        return statistics.mean(1 / (1 + sum(x[key] == value for x in self._tried)) for key, value in changed)
