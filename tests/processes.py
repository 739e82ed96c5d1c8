"""Runs scripts in fresh interpreters, and waits for conditions without assuming how long they take."""

import subprocess
import sys
import textwrap
import threading
import time


def run_script(source, *arguments, **options):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120, **options)


def start_script(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def eventually(condition):
    deadline = time.monotonic() + 30
    while not condition():
        if time.monotonic() > deadline:
            return False
        time.sleep(0.002)
    return True


def stoker_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("stoker")]
