"""Reads one input in a process of its own, under caps on memory and time."""

import multiprocessing
import os
import resource
import tempfile
import time
from pathlib import Path

import psutil

import stoker
from checks.limits.cases import LIMITS

_SECONDS = 120


def _capped(number, path, megabytes, results):
    """Sends the error's text, if there is one, the CPU seconds and the resident memory that reading added."""
    before, started = psutil.Process().memory_info(), time.process_time()
    resource.setrlimit(resource.RLIMIT_DATA, (before.data + megabytes * 10**6,) * 2)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again.
    try:
        LIMITS[number].read(path)
        said = None
    except Exception as error:
        said = str(error) if isinstance(error, stoker.DataError) else f"not a DataError, but a {type(error).__name__}"
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    results.send((said, time.process_time() - started, peak - before.rss))


def tried(number, size, megabytes, words):
    """Whether it went as it should, and a cell of the table."""
    context = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(prefix="stoker-limits-") as folder:
        os.environ["STOKER_CACHE_DIR"] = folder
        LIMITS[number].write(path := Path(folder, LIMITS[number].file), size)
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=_capped, args=(number, path, megabytes, theirs))
        with theirs:
            child.start()
        try:
            if not ours.poll(_SECONDS):
                return False, f"FAILED: no end in {_SECONDS} s"
            said, seconds, peak = ours.recv()
        except EOFError:
            return False, "FAILED: the process died"
        finally:
            child.kill()
            child.join()
    is_right = words in (said or "") if words else said is None
    figures = f"{size:,}: {seconds:.1f} s, {peak / 1e6:.0f} MB of {megabytes}"
    return is_right, figures if is_right else f"FAILED: {figures}: {(said or 'it was read')[:300]}"
