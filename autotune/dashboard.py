"""Copies trials into Optuna's own tables in the same database, where optuna-dashboard finds them.

The copy is never read back, so a change in Optuna's schema can't cost a result.
"""

from __future__ import annotations

import datetime
import logging
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from tilewright.autotune.database import Database
from tilewright.autotune.kernel_search import as_optuna_trial
from tilewright.autotune.samplers import quietly
from tilewright.autotune.studies import Entry, Study

ATTEMPTS = 3  # to open the storage: processes that create Optuna's tables at once get in each other's way

log = logging.getLogger("tilewright")


class Dashboard:
    """After a failure it warns once, and does nothing more."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._storage: optuna.storages.RDBStorage | None = None
        self._copies: dict[str, int] = {}  # Optuna's number for each study that is up to date
        with self._warning():
            self._storage = _open(database.storage.url)

    def close(self) -> None:
        if self._storage:
            self._storage.remove_session()
            self._storage.engine.dispose()
            self._storage = None

    def show(self, entries: Sequence[Entry]) -> None:
        """They are in the database already."""
        new = {entry.study.id: entry.study for entry in entries if entry.study.id not in self._copies}
        with self._warning():
            for entry in entries:
                if self._storage and entry.study.id not in new:
                    self._storage.create_new_trial(self._copies[entry.study.id], _copy(entry))
        for study in new.values():
            self.catch_up(study)

    def catch_up(self, study: Study) -> None:
        """Copies whichever of its trials are missing."""
        if not (storage := self._storage):
            return
        with self._warning():
            with suppress(optuna.exceptions.DuplicatedStudyError):
                number = storage.create_new_study([optuna.study.StudyDirection.MINIMIZE], _name(study))
                for key, value in {**vars(study.platform), "kernel": study.kernel}.items():
                    storage.set_study_user_attr(number, key, value)
            number = self._copies[study.id] = storage.get_study_id_from_name(_name(study))
            shown = {trial.user_attrs.get("id") for trial in storage.get_all_trials(number, deepcopy=False)}
            for entry in self._database.history(study.id):
                if entry.id not in shown:
                    storage.create_new_trial(number, _copy(entry))

    def remove(self, studies: Iterable[Study]) -> None:
        with self._warning():
            for study in studies:
                with suppress(KeyError):
                    if self._storage:
                        self._storage.delete_study(self._storage.get_study_id_from_name(_name(study)))

    @contextmanager
    def _warning(self) -> Iterator[None]:
        try:
            with quietly():
                yield
        except Exception as error:
            cause = str(error).partition("\n")[0]
            log.warning("results are kept, but optuna-dashboard will miss some: %s", cause)
            self.close()


def _open(url: str) -> optuna.storages.RDBStorage:
    for _ in range(ATTEMPTS - 1):
        with suppress(Exception):
            return optuna.storages.RDBStorage(url)
        time.sleep(0.2)
    return optuna.storages.RDBStorage(url)


def _name(study: Study) -> str:
    return f"{study.title[:300]} threads={study.platform.threads} {study.sampler} {study.id[:8]}"


def _copy(entry: Entry) -> optuna.trial.FrozenTrial:
    trial, choices = entry.trial, entry.study.choices
    params = {k: v for k, v in trial.schedule.items() if len(choices.get(k, ())) > 1 and v in choices[k]}
    distributions: dict[str, BaseDistribution] = {
        key: CategoricalDistribution(choices[key]) for key in params
    }
    copy = as_optuna_trial(trial, params, distributions)
    copy.user_attrs = {"id": entry.id} | ({"note": f"{trial.state}: {trial.note}"} if trial.note else {})
    copy.datetime_complete = datetime.datetime.fromtimestamp(entry.created)
    copy.datetime_start = copy.datetime_complete - datetime.timedelta(seconds=entry.cost)
    return copy
