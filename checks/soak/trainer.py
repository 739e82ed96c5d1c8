"""A process that holds ranks of the pipelines, and takes their steps when it is told to."""

import contextlib
import gc
import itertools
import linecache
import multiprocessing
import os
import sys
import threading
import time
import traceback

import numpy as np
import psutil

import stoker
from checks.soak.pipelines import PIPELINES, contents

_HANG_SECONDS = 180


class Failure(Exception):
    """What the soak is there to find."""


class Ranks:
    """What the process does. A rank is known by its pipeline's name, its number and the world's size."""

    def __init__(self, site, plant):
        self._site, self._plant = site, plant
        self._loaders, self._passes, self._earlier, self._leaked = {}, {}, {}, []

    def open(self, key, batch_size, states=None, endless=False):
        name, *share = key
        rows = PIPELINES[name](self._site, share)
        if self._plant == "loss":
            rows = rows.filter(lambda row: row["id"] != 4321)
        loader = self._loaders[key] = (rows.repeat() if endless else rows).batch(batch_size).loader()
        if states:
            loader.load_state_dict(states)

    def step(self, key, epoch, batches):
        """The ids of that many batches, whether the epoch has ended, and the text of any `StorageError`."""
        loader, ids = self._loaders[key], []
        if key not in self._passes:
            if loader.epoch > epoch:  # It was saved after its last batch.
                return ids, True, None
            self._passes[key] = iter(loader)
        try:
            for batch in itertools.islice(self._passes[key], batches):
                if not np.array_equal(batch["x"], contents(batch["id"])):
                    raise Failure(f"wrong contents among the rows {batch['id'].tolist()}")
                ids += batch["id"].tolist()
                batches -= 1
        except stoker.StorageError as error:
            return ids, False, str(error)
        if batches:
            del self._passes[key]
        if self._plant == "leak":
            self._leaked.append((os.urandom(200_000), os.dup(0)))
        return ids, batches > 0, None

    def state(self, key):
        state = self._loaders[key].state_dict()
        if self._plant == "repeat":  # A checkpoint that is one behind.
            state, self._earlier[key] = self._earlier.get(key, state), state
        return state

    def close(self, key, politely):
        loader = self._loaders.pop(key)
        self._passes.pop(key, None)
        self._earlier.pop(key, None)
        if politely:
            loader.close()

    def objects(self):
        linecache.clearcache()  # The first error through a module brings in its source.
        gc.collect()
        return sys.getallocatedblocks(), set(sys.modules)


def _serve(connection, site, plant):
    ranks = Ranks(site, plant)
    while True:
        try:
            verb, arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(getattr(ranks, verb)(*arguments))
        except Exception:
            connection.send(Failure(traceback.format_exc()))


class Trainer:
    """The soak's handle on such a process."""

    def __init__(self, name, site, plant):
        self.name, self._arguments = name, (site, plant)
        self.start()

    def start(self):
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._child = context.Process(target=_serve, args=(theirs, *self._arguments), daemon=True)
        with theirs:
            self._child.start()
        self.process = psutil.Process(self._child.pid)

    def ask(self, verb, *arguments):
        what = f"{self.name}: {verb} {arguments[:1]}"
        self._connection.send((verb, arguments))
        if not self._connection.poll(_HANG_SECONDS):
            raise Failure(f"{what}: no answer in {_HANG_SECONDS} s")
        try:
            answer = self._connection.recv()
        except EOFError:
            self._child.join()
            raise Failure(f"{what}: the process ended with status {self._child.exitcode}") from None
        if isinstance(answer, Failure):
            raise Failure(f"{what}: {answer}")
        return answer

    def kill_worker(self, rng):
        """A moment from now, so that it can fall within a step. Returns whether there is one."""
        workers = self.process.children()
        if workers:
            threading.Timer(rng.uniform(0, 0.03), _kill, [rng.choice(workers)]).start()
        return bool(workers)

    def kill(self):
        """Kills it outright. Its workers must then go by themselves."""
        workers = self.process.children(recursive=True) if self._child.is_alive() else []
        self._child.kill()
        self._child.join()
        self._connection.close()
        if left := [worker for worker in workers if not _ends(worker)]:
            for worker in left:
                _kill(worker)
            raise Failure(f"{self.name}: {len(left)} workers outlived it")


def _kill(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def _ends(process):
    """An orphan stays a zombie where nothing reaps it."""
    deadline = time.monotonic() + 20
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.status() != psutil.STATUS_ZOMBIE:
            if time.monotonic() > deadline:
                return False
            time.sleep(0.05)
    return True
