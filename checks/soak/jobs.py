"""Runs one pipeline on trainers, and keeps the books: each sample must come once in each epoch."""

import dataclasses
import json

import numpy as np

from checks.soak.pipelines import ROWS
from checks.soak.trainer import Failure, Trainer

WORLD_SIZES = (1, 2, 3, 5)
BATCH_SIZES = (7, 32, 100, 256)


def check_epoch(what, ids):
    counts = np.bincount(np.asarray(ids, int), minlength=ROWS)
    lost, repeated = np.flatnonzero(counts == 0), np.flatnonzero(counts > 1)
    if len(lost) or len(repeated):
        raise Failure(f"{what}: {len(lost)} lost {lost[:8].tolist()}, {len(repeated)} repeated {repeated[:8].tolist()}")


@dataclasses.dataclass
class Rank:
    key: tuple
    trainer: Trainer
    batch_size: int
    unsaved: list = dataclasses.field(default_factory=list)  # the ids since the checkpoint
    owed: list = dataclasses.field(default_factory=list)  # those that it had before it was killed, and must give again
    ended: bool = False
    exposed: bool = False  # to an outage, so that a StorageError is in order


class Elastic:
    """A job that is saved, restarted at other sizes, and loses ranks."""

    def __init__(self, name, trainers, rng, tally):
        self.name, self._trainers, self._rng, self._tally = name, trainers, rng, tally
        self._epoch, self._saved_ids, self._states, self._ranks = 0, [], None, []
        self.in_outage = False

    def start(self):
        """From the checkpoint, at any size."""
        world = self._rng.choice(WORLD_SIZES)
        self._tally["restarts at another world size"] += bool(self._states) and world != len(self._states)
        for number in range(world):
            rank = Rank((self.name, number, world), self._rng.choice(self._trainers), self._rng.choice(BATCH_SIZES))
            self._ranks.append(rank)
            self._open(rank)

    def _open(self, rank):
        rank.ended = rank.exposed = self.in_outage = False  # Nothing can be opened in an outage.
        rank.trainer.ask("open", rank.key, rank.batch_size, self._states)

    def stop(self):
        """What came since the checkpoint is forgotten. Some loaders are closed, and some only dropped."""
        for rank in self._ranks:
            rank.trainer.ask("close", rank.key, self._rng.random() < 0.7)
        self._ranks = []

    def checkpoint(self):
        self.in_outage = False
        self._states = json.loads(json.dumps([rank.trainer.ask("state", rank.key) for rank in self._ranks]))
        for rank in self._ranks:
            self._saved_ids += rank.unsaved
            rank.unsaved = []
        self._tally["checkpoints"] += 1

    def revive(self, trainer):
        """The ranks of a killed trainer go back to the checkpoint, while the others go on."""
        for rank in self._ranks:
            if rank.trainer is trainer:
                rank.owed, rank.unsaved = rank.unsaved + rank.owed, []
                self._open(rank)
                self._tally["ranks killed"] += 1

    def begin_outage(self):
        self.in_outage = True
        for rank in self._ranks:
            rank.exposed = True

    def step(self):
        for rank in self._ranks:
            if not rank.ended:
                self._step(rank)
        if all(rank.ended for rank in self._ranks):
            self.checkpoint()
            check_epoch(f"{self.name}, epoch {self._epoch}", self._saved_ids)
            self._tally.update({"epochs checked": 1, "samples checked": ROWS})
            self._epoch, self._saved_ids = self._epoch + 1, []
            for rank in self._ranks:
                rank.ended = False

    def _step(self, rank):
        batches = self._rng.randint(1, 1 + 400 // rank.batch_size)
        ids, rank.ended, error = rank.trainer.ask("step", rank.key, self._epoch, batches)
        if ids[: len(rank.owed)] != rank.owed[: len(ids)]:
            raise Failure(f"{rank.key}, epoch {self._epoch}: after its restart, other samples came than before")
        rank.owed, rank.unsaved = rank.owed[len(ids) :], rank.unsaved + ids
        if error:
            if not rank.exposed:
                raise Failure(f"{rank.key}: a passing fault was not retried: {error}")
            self._tally["errors in an outage, resumed from"] += 1
            self.checkpoint()
            rank.trainer.ask("close", rank.key, True)
            self._open(rank)


class Steady:
    """A job with one loader for the whole run. If `endless`, it has one pass, too."""

    def __init__(self, name, trainer, tally, *, endless):
        self._key, self._trainer, self._tally, self._endless = (name, 0, 1), trainer, tally, endless
        self._epoch, self._ids = 0, []
        trainer.ask("open", self._key, 100, None, endless)

    def step(self):
        ids, ended, error = self._trainer.ask("step", self._key, self._epoch, 6)
        if error:
            raise Failure(f"{self._key}: a passing fault was not retried: {error}")
        self._ids += ids
        if ended or (self._endless and len(self._ids) >= ROWS):
            count = len(self._ids) if ended else ROWS
            check_epoch(f"{self._key[0]} in {self._trainer.name}, epoch {self._epoch}", self._ids[:count])
            self._tally.update({"epochs checked": 1, "samples checked": ROWS})
            self._epoch, self._ids = self._epoch + 1, self._ids[count:]
