"""Every trial that was ever made, in SQLite or PostgreSQL."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from tilewright.autotune.measure import State, Trial
from tilewright.autotune.storage import open_storage
from tilewright.autotune.studies import Entry, Platform, Run, Study

_DETAILS = [x.name for x in dataclasses.fields(Study) if x.name not in ("platform", "signature", "family")]
_STUDIES = "SELECT id, signature, family, hardware, threads, emitter, details FROM tilewright_studies s"
_TRIALS = (
    "SELECT t.study, t.schedule, t.state, t.seconds, t.won, t.note, t.run, t.cost, t.created, t.id "
    "FROM tilewright_trials t JOIN tilewright_studies s ON s.id = t.study"
)
_RUNS = "SELECT id, hardware, emitter, budget, details, created FROM tilewright_runs"


class Database:
    """Each write is a transaction, so a killed process loses nothing that it had added."""

    def __init__(self, location: str, write: bool = False) -> None:
        self.storage = open_storage(location, write)

    def close(self) -> None:
        self.storage.close()

    def entries(self) -> list[Entry]:
        return self._entries("1 = 1")

    def history(self, study: str) -> list[Entry]:
        return self._entries("s.id = ?", study)

    def trials_of(self, signature: str, platform: Platform, only_winners: bool = False) -> list[Entry]:
        where = "s.signature = ? AND s.hardware = ? AND s.threads = ? AND s.emitter = ?"
        return self._entries(where, signature, *vars(platform).values(), only_winners=only_winners)

    def winners_in(self, family: str) -> list[Entry]:
        """On any platform."""
        return self._entries("s.family = ?", family, only_winners=True)

    def costs(self, run: str) -> list[float]:
        """Of each trial that it has made."""
        return [
            cost for (cost,) in self.storage.rows("SELECT cost FROM tilewright_trials WHERE run = ?", run)
        ]

    def runs(self) -> list[Run]:
        return self._runs(_RUNS)

    def finished(self, run: str) -> Run | None:
        return next(iter(self._runs(f"{_RUNS} WHERE id = ?", run)), None)

    def has_finished(self, run: str, budget: float) -> bool:
        """A larger budget than any before it takes a run up again."""
        found = self.finished(run)
        return found is not None and found.budget >= budget

    def add(self, entries: Sequence[Entry] = (), runs: Iterable[Run] = ()) -> int:
        """All or nothing. Returns how many of the entries are new."""
        with self.storage.transaction():
            for study in {entry.study.id: entry.study for entry in entries}.values():
                self._add_study(study)
            for run in runs:
                self._add_run(run)
            return sum(map(self._add_entry, entries))

    def remove(self, studies: Iterable[str], runs: Iterable[str]) -> None:
        """A run that has lost trials no longer counts as finished."""
        execute = self.storage.execute
        with self.storage.transaction():
            for study in studies:
                of_study = "SELECT run FROM tilewright_trials WHERE study = ?"
                execute(f"DELETE FROM tilewright_runs WHERE id IN ({of_study})", study)
                execute("DELETE FROM tilewright_trials WHERE study = ?", study)
                execute("DELETE FROM tilewright_studies WHERE id = ?", study)
            for run in runs:
                execute("DELETE FROM tilewright_runs WHERE id = ?", run)

    def _add_study(self, study: Study) -> None:
        self.storage.execute(
            "INSERT INTO tilewright_studies VALUES (?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(study.id, study.signature, study.family, *vars(study.platform).values()),
            json.dumps({name: getattr(study, name) for name in _DETAILS}),
        )

    def _add_entry(self, entry: Entry) -> int:
        trial = entry.trial
        return self.storage.execute(
            "INSERT INTO tilewright_trials VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT DO NOTHING",
            *(
                entry.id,
                entry.study.id,
                entry.run,
                entry.created,
                entry.cost,
                json.dumps(dict(trial.schedule)),
            ),
            *(
                trial.state.value,
                trial.seconds if trial.seconds < math.inf else None,
                int(trial.won),
                trial.note,
            ),
        )

    def _add_run(self, run: Run) -> None:
        self.storage.execute(
            "INSERT INTO tilewright_runs VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE "
            "SET created = excluded.created, budget = excluded.budget, details = excluded.details "
            "WHERE excluded.budget > tilewright_runs.budget",
            *(run.id, run.hardware, run.emitter, run.created, run.budget, json.dumps(run.details)),
        )

    def _entries(self, where: str, *values: Any, only_winners: bool = False) -> list[Entry]:
        """Oldest first."""
        won = " AND t.won = 1" if only_winners else ""
        rows = self.storage.rows(f"{_TRIALS} WHERE {where}{won} ORDER BY t.created, t.id", *values)
        with self._decoding():
            found = self.storage.rows(f"{_STUDIES} WHERE {where}", *values) if rows else []
            studies = {row[0]: _study(*row[1:]) for row in found}
            # Another process may have pruned a study between the two queries.
            return [Entry(studies[row[0]], _trial(*row[1:6]), *row[6:]) for row in rows if row[0] in studies]

    def _runs(self, query: str, *values: Any) -> list[Run]:
        with self._decoding():
            return [
                Run(key, hardware, emitter, float(budget), dict(json.loads(details)), created)
                for key, hardware, emitter, budget, details, created in self.storage.rows(query, *values)
            ]

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise self.storage.damaged(f"a record can't be read: {error}") from None


def _study(signature: str, family: str, hardware: str, threads: int, emitter: str, details: str) -> Study:
    fields = json.loads(details)
    known = {name: fields[name] for name in _DETAILS}
    return Study(Platform(hardware, threads, emitter), signature=signature, family=family, **known)


def _trial(schedule: str, state: str, seconds: float | None, won: int, note: str) -> Trial:
    chosen = {key: int(value) for key, value in json.loads(schedule).items()}
    return Trial(chosen, State(state), math.inf if seconds is None else float(seconds), bool(won), note)
