"""Loops and functions whose time is spent asleep, so that they are as slow on a busy machine as on an idle one."""

import inspect
import time


def slow(number):
    number += 0
    time.sleep(0.02)  # the slow line
    return number


def slow_rows():
    for number in range(30):
        time.sleep(0.02)  # the slow line
        yield number


def slow_line(function):
    lines, first = inspect.getsourcelines(function)
    return first + next(place for place, line in enumerate(lines) if "the slow line" in line)


def train(loader, step=0.0, epochs=1):
    for _ in range(epochs):
        for _ in loader:
            if step:
                time.sleep(step)
    return loader.report()


def stage_named(report, name):
    [stage] = [stage for stage in report.stages if stage.name == name]
    return stage
