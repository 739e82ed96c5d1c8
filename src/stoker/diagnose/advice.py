"""What to change, and what it would give. Each rule changes the costs as its advice would, and asks the model."""

from __future__ import annotations

import bisect
import dataclasses
import heapq
import math
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from stoker.diagnose import model
from stoker.diagnose.findings import Advice
from stoker.diagnose.model import CROWDED, TRAINER, Costs, Hold, Op, ThreadGroup
from stoker.executors import CLUSTERS, JOIN_COMMANDS
from stoker.plan.role import Role
from stoker.runtime.memory import format_size
from stoker.words import duration

_LEAST_GAIN = 1.1
_NEARLY = 0.85  # Advice that gives this share of the best rate is as good, and the simpler change goes first.
_MOST_ADVICE = 3
# Each place that a rule tries costs a pass over all operators. It visits about this many, but tries at least a few.
_MOST_VISITS, _FEWEST_TRIES = 2500, 3
_CALL_SECONDS, _LONG_CALL_SECONDS = 50e-6, 250e-6  # Below these, a row's time is mostly or perhaps Python's overhead.
_BYTES_PER_CALL = 8000  # A NumPy call takes as long to set up as to go through these.
_CACHED_ROW_SECONDS, _MEMORY_BYTES_PER_SECOND, _DISK_BYTES_PER_SECOND = 1e-6, 4e9, 1.5e9
_SMALL_REQUEST_BYTES = 1 << 20
_FAST_FOLDER = '"/fast/disk/folder"'
# Advice is ranked by rate within these: it applies as it stands; it needs something that the run has not shown, such
# as more epochs or more hardware; or it says no more than where to look.
_SURE, _IF, _VAGUE = range(3)


class _Idea(NamedTuple):
    kind: str
    op: Op | None
    text: str
    code: str
    rate: float
    tier: int = _SURE


def advise(costs: Costs) -> tuple[Advice, ...]:
    """The advice for a run that is input-bound, the best first."""
    ideas = [idea for rule in _RULES for idea in rule(costs) if idea.rate * costs.seconds >= _LEAST_GAIN]
    if not any(idea.tier == _SURE for idea in ideas):
        ideas += _code(costs)
    ranked: list[_Idea] = []
    while ideas and len(ranked) < _MOST_ADVICE:
        tier = [idea for idea in ideas if idea.tier == min(other.tier for other in ideas)]
        ranked.append(next(idea for idea in tier if idea.rate >= _NEARLY * max(other.rate for other in tier)))
        ideas = [idea for idea in ideas if idea.kind != ranked[-1].kind]
    return tuple(
        Advice(idea.kind, idea.text, idea.code, idea.rate, idea.rate * costs.seconds, idea.op.id if idea.op else None)
        for idea in ranked
    )


def _costliest(costs: Costs, ops: Iterable[Op], cost: Callable[[Op], float] = lambda op: op.seconds) -> list[Op]:
    """The operators among `ops` that a rule should try, in their order: all of them, unless the pipeline is huge."""
    count = max(_MOST_VISITS // max(len(costs.ops), 1), _FEWEST_TRIES)
    return sorted(heapq.nlargest(count, ops, key=cost), key=lambda op: op.id)


def _rate(costs: Costs, *changed: Op) -> float:
    return model.predicted_rate(costs, costs.with_ops(changed))


def _lean_rate(costs: Costs, *changed: Op) -> float:
    """`_rate`, without the CPU time that no meter sees and the step cannot explain, as for requests or frees."""
    after = dataclasses.replace(costs.with_ops(changed), other_cpu=min(costs.other_cpu, costs.step))
    return model.predicted_rate(costs, after)


def _call(op: Op) -> str:
    """An operator's call as the user wrote it, without what the plan has added."""
    return op.name.partition("): ")[0] + ")" if "): " in op.name else op.name


def _bare(op: Op) -> str:
    """An operator's call with dots for its arguments, for a name that only describes those, and so is not code."""
    return f"{op.name.lstrip('[').partition('(')[0]}(...)"


def _filling(costs: Costs) -> Iterator[_Idea]:
    if (slow := model.bottleneck(costs)) and slow.cached:
        text = (
            f"{slow.name} is filling the cache, and does not run again once one whole epoch has been read. "
            "A cache on disk also lasts from one run to the next."
        )
        rate = _rate(costs, *(op.scaled(0, rows=0) for op in costs.ops if op.cached))
        yield _Idea("filling", slow, text, f".cache({_FAST_FOLDER})", rate)


def _generator(costs: Costs) -> Iterator[_Idea]:
    for op in _costliest(costs, (op for op in costs.ops if op.role is Role.GENERATOR and op.group != TRAINER)):
        freed = costs.with_ops([dataclasses.replace(op, serial=False)])
        freed = freed.with_groups({op.group: ThreadGroup(movable=True)})
        text = (
            f"{op.name} is a generator, so it is sequential: only one thread can run it. Move the body of its "
            "loop into a function of the index, which runs in parallel."
        )
        rate = model.predicted_rate(costs, model.widened(freed, [op.group]))
        yield _Idea("generator", op, text, "stoker.range(n).map(load_one)", rate)


def _inline(costs: Costs) -> Iterator[_Idea]:
    slow = model.bottleneck(costs)
    if costs.groups[TRAINER].hold is not Hold.INLINE or not slow or slow.group != TRAINER:
        return
    groups, moved = list(costs.groups), []
    for op in costs.members[TRAINER]:
        movable = op.role in model.USERS_CODE and op.role is not Role.GENERATOR
        moved.append(dataclasses.replace(op, group=len(groups), serial=not movable and op.role is not Role.READER))
        groups.append(ThreadGroup(movable=movable))
    after = dataclasses.replace(costs.with_ops(moved), groups=tuple(groups))
    rate = model.predicted_rate(costs, model.widened(after, range(len(costs.groups), len(groups))))
    text = (
        f'executor="inline" runs {slow.name} on the trainer\'s own thread, with no read-ahead. If the function is '
        "independent of its earlier calls, leave that out."
    )
    yield _Idea("inline", slow, text, 'dataset.loader()  # and no executor="inline" in any map', rate)


def _held(costs: Costs) -> Iterator[_Idea]:
    """Advises widening each thread group that is as slow as the bottleneck, and would gain by that."""

    def per_thread(op: Op) -> float:
        return op.seconds / costs.groups[op.group].width

    slow = model.bottleneck(costs)
    slowest = [
        max(ops, key=per_thread)
        for number, group in enumerate(costs.groups)
        if group.hold not in (Hold.NATURE, Hold.INLINE, Hold.TRIAL)
        and (ops := costs.parallel(number))
        and model.load(costs, number) >= 0.1
    ]
    for op in _costliest(costs, (op for op in slowest if op is max(slow or op, op, key=per_thread)), per_thread):
        group, numbers = costs.groups[op.group], [op.group]
        if group.hold in (Hold.WORKERS, Hold.BUDGET):  # One setting of the loader holds them all.
            numbers = [number for number, other in enumerate(costs.groups) if other.hold is group.hold]
        after = model.widened(costs, numbers)
        rate, wider = model.predicted_rate(costs, after), after.groups[op.group]
        threads = math.ceil(1.5 * rate * sum(one.seconds for one in costs.parallel(op.group)))
        if wider.processes or threads > group.width:
            kind, text, code = _loosened(costs, op, group, wider.width if wider.processes else 0, threads)
            yield _Idea(kind, op, text, code, rate)


def _loosened(costs: Costs, op: Op, group: ThreadGroup, processes: int, threads: int) -> tuple[str, str, str]:
    """The kind, text and code of the advice that gives a group that many processes or, with none, threads."""
    does = "computes in Python, which needs processes" if processes else "could use more threads"
    if op.idle > op.cpu:
        does = f"mostly waits, {duration(op.idle / op.rows)} a row, as for the latency of storage"
    start = f"{op.name} {does}"
    if group.hold is Hold.BUDGET:
        needed = costs.budget + (3 * processes * costs.worker_bytes if processes else 2 * threads * group.thread_bytes)
        unit = 10 ** int(math.log10(needed))
        size = format_size(math.ceil(needed / unit) * unit).replace(" ", "")
        text = f"{start}, but the memory budget of {format_size(costs.budget)} is too tight for that. Raise it."
        return "memory", text, f'dataset.loader(memory="{size}")'
    if group.hold is Hold.WORKERS:
        text = f"{start}, but workers= allows only {group.width} at once. Leave it out."
        return "workers", text, "dataset.loader()  # without workers="
    if group.hold is Hold.CALLS:
        text = f"{start}, but num_parallel_calls allows only {group.width} at once. Leave it out."
        return "workers", text, f".{_call(op)}  # without num_parallel_calls"
    if group.hold is Hold.THREADS:
        text = f'{start}, but executor="threads" fixes where it runs. Leave it out.'
        return "executor", text, "dataset.loader()  # and no executor= in any map"
    if group.hold is Hold.REFUSAL and processes:
        text = f"{start}, but {group.refusal}. Have the function open or set up what it needs itself, in each process."
        return "processes", text, "dataset.map(function, setup=make_resource)  # function(element, resource)"
    if group.hold in (Hold.EXCLUSIVE, Hold.REFUSAL):
        text = f"{start}, but only one thread at a time may call it. If it is thread-safe, say so."
        return "threads", text, f'dataset.loader(executor="threads", workers={threads})'
    code = (
        'dataset.loader(executor="processes")'
        if processes
        else f'dataset.loader(executor="threads", workers={threads})'
    )
    return "tuning", f"{start}. The run ended before the tuner had got there. To start there, say so.", code


def _inner(costs: Costs) -> Iterator[_Idea]:
    if (op := model.bottleneck(costs)) and op.inner and op.role in (Role.MAP, Role.FILTER):
        after = model.widened(costs.with_groups({op.group: ThreadGroup(movable=True)}), [op.group])
        outer = next(one for one in costs.ops[op.id :] if not one.inner).name.partition("(")[0]
        text = f"{op.name} runs inside the datasets of {outer}, where each is tuned apart. Apply it to the result."
        yield _Idea("inner", op, text, f".{outer}(...).{op.name}", model.predicted_rate(costs, after))


def _maps_before(costs: Costs, op: Op) -> list[Op]:
    """The unbroken run of maps that feeds an operator, in order."""
    maps: list[Op] = []
    while len(op.inputs) == 1 and (op := costs.ops[op.inputs[0]]).role in (Role.MAP, Role.OTHER) and op.inputs:
        if op.role is Role.MAP:
            maps.insert(0, op)
        elif op.order or maps:
            break
    return maps


def _after_maps(costs: Costs, role: Role) -> list[tuple[Op, list[Op]]]:
    """The operators of a role that come after the costliest maps, each with those maps."""
    runs = {op.id: _maps_before(costs, op) for op in costs.ops if op.role is role}
    fed = (costs.ops[id] for id, maps in runs.items() if maps and maps[-1].rows)
    return [(op, runs[op.id]) for op in _costliest(costs, fed, lambda op: sum(one.seconds for one in runs[op.id]))]


def _filter(costs: Costs) -> Iterator[_Idea]:
    for op, maps in _after_maps(costs, Role.FILTER):
        kept, most = min(op.rows / maps[-1].rows, 1), max(one.seconds for one in maps)
        # It need only go ahead of the work that counts.
        maps = maps[next(n for n, one in enumerate(maps) if one.seconds >= 0.1 * most) :]
        text = (
            f"{op.name} drops {1 - kept:.0%} of the rows after {maps[0].name} has worked on them. If it can tell "
            "from what comes before, filter first."
        )
        rate = _rate(costs, *(one.scaled(kept, rows=one.rows * kept) for one in maps))
        yield _Idea("filter", op, text, "".join(f".{one.name}" for one in (op, *maps)), rate)


def _storage(costs: Costs) -> Iterator[_Idea]:
    waiting = [op for op in costs.ops if op.storage > 0.25 * op.seconds]
    if not waiting:
        return
    op = max(waiting, key=lambda op: op.storage / (1 if op.serial else costs.groups[op.group].width))
    # A scan gives only positions, so the rows are weighed at the step that reads them.
    reader = next((one for one in costs.ops if one.inputs == (op.id,) and one.role is Role.READER), op)
    size = op.request_bytes or (reader.row_bytes if op.scattered else math.inf)
    speed = reader.rows * reader.row_bytes / costs.seconds
    if size < _SMALL_REQUEST_BYTES:
        kind, text = "latency", f"{_call(op)} waits on the latency of storage, for reads of about {format_size(size)}."
    else:
        kind, text = "bandwidth", f"{_call(op)} waits on the bandwidth of storage, at {format_size(speed)}/s of rows."
    text += f" Keep a copy on a fast local disk{_size_in_words(reader)}. The rate is that of later epochs."
    if op.scattered:
        text += " Or stream the files, with shuffle(10_000) in place of shuffle()."
    code = f"{_bare(op)}.cache({_FAST_FOLDER})"
    code = f"{_bare(op)[:-1]}, local_cache={_FAST_FOLDER})" if op.request_bytes else code
    local = [dataclasses.replace(one, storage=0.0) for one in waiting]
    reading = reader.cpu + reader.rows * reader.row_bytes / _MEMORY_BYTES_PER_SECOND
    rate = _lean_rate(costs, *local, dataclasses.replace(reader, storage=0.0, cpu=reading))
    yield _Idea(kind, op, text, f"stoker.{code}" if op.role is Role.READER else code, rate)


def _size_in_words(op: Op) -> str:
    if op.epoch_rows is None:
        return f", which takes {format_size(op.row_bytes)} a row"
    return f", which takes about {format_size(op.epoch_rows * op.row_bytes)}"


def _device(costs: Costs) -> Iterator[_Idea]:
    for op in costs.ops:
        if op.role is Role.DEVICE and op.inputs:
            size = format_size(costs.ops[op.inputs[0]].row_bytes)
            text = (
                f"The copy to the device is slow: {duration(op.seconds / op.rows)} for {size}. Send fewer bytes, and "
                "widen them on the device. The rate is for half as many, as float16 gives; uint8 gives a quarter."
            )
            code = ".map(to_float16).map(to_float32, device_ok=True).to_device(device)"
            yield _Idea("device", op, text, code, _rate(costs, op.scaled(0.5)))


def _restart(costs: Costs) -> Iterator[_Idea]:
    if costs.passes > 1 and costs.restart > (costs.seconds - costs.step) / 2:
        text = (
            "Most of the waiting is for the first element of each epoch, while the queues are empty. Make one pass "
            "of all the epochs, so that the next is read ahead."
        )
        rate = 1 / max(costs.seconds - costs.restart, model.modelled_seconds(costs))
        yield _Idea("epochs", None, text, "dataset.repeat(epochs)", rate)


def _batches(costs: Costs) -> Iterator[_Idea]:
    for stack, maps in _after_maps(costs, Role.STACK):
        if not stack.rows:
            continue
        size, slow = maps[-1].rows / stack.rows, max(maps, key=lambda op: op.seconds)
        maps = maps[maps.index(slow) :]
        each, share = slow.seconds / max(slow.rows, 1e-9), 1 / size + slow.row_bytes / _BYTES_PER_CALL
        if each > _LONG_CALL_SECONDS or share > 0.5 or slow.idle > slow.cpu:
            continue
        changed = [op.scaled(share, rows=stack.rows, row_bytes=stack.row_bytes) for op in maps]
        if all(op.role in (Role.READER, Role.OTHER) for op in costs.upstream(slow)[:-1]):  # They give columns.
            changed += [op.scaled(share) for op in costs.upstream(stack) if op.id > maps[-1].id]
        text = (
            f"{slow.name} is called for every row, and takes only {duration(each)}, most of it overhead. If it can "
            "be vectorised to work on a whole batch, call it after the batch."
        )
        code = "".join(f".{_call(op)}" for op in (stack, *maps))
        rate = _lean_rate(costs, *changed)
        yield _Idea("vectorize", slow, text, code, rate, _SURE if each < _CALL_SECONDS else _IF)


def _places_to_cache(costs: Costs, shuffled: bool) -> list[Op]:
    """The operators after which a cache would keep the same samples in every epoch, and save the most."""
    saved: list[float] = []  # by a cache after each. What bars one bars it after all that follow, too.
    for op in costs.ops:
        barred = op.random or op.role is Role.DEVICE or (shuffled and op.role in (Role.STACK, Role.COLLATE))
        saved.append(-math.inf if barred else op.seconds + sum(saved[id] for id in op.inputs))
    parsed = {id for op in costs.ops if op.role is Role.READER for id in op.inputs}

    def suits(op: Op) -> bool:
        if saved[op.id] < 0 or op.inner or op.cached or op.storage > 0.25 * op.seconds:
            return False
        if op.role is Role.READER:
            return op.id not in parsed  # A scan gives only positions.
        # The rows of a FUNCTION, such as lengths or inner datasets, are not yet those that the user sees.
        return op.role not in (Role.OTHER, Role.CACHE, Role.FUNCTION) or _joins_inner(costs, op)

    return _costliest(costs, filter(suits, costs.ops), lambda op: saved[op.id])


def _joins_inner(costs: Costs, op: Op) -> bool:
    """Whether an operator is a `flat_map` or an `interleave` whose inner datasets have operators of their own."""
    return bool(op.inputs) and costs.ops[op.inputs[0]].inner


def _cache(costs: Costs) -> Iterator[_Idea]:
    """One idea for each place where a cache could go. The first that is nearly the best wins."""
    shuffled, again = model.has_call(costs.ops, "shuffle"), costs.passes > 1 or model.has_call(costs.ops, "repeat")
    for op in _places_to_cache(costs, shuffled):
        before = costs.upstream(op)
        is_described = op.role in (Role.READER, Role.SEQUENCE) or op.name.startswith("bucket(")
        call = _bare(op) if is_described or _joins_inner(costs, op) else _call(op)
        in_memory = op.epoch_rows is not None and op.epoch_rows * op.row_bytes < costs.budget / 2
        speed = _MEMORY_BYTES_PER_SECOND if in_memory else _DISK_BYTES_PER_SECOND
        reading = op.rows * (_CACHED_ROW_SECONDS + op.row_bytes / speed)
        saved = [one.scaled(0, rows=0) for one in before[:-1]]
        rate = _rate(costs, *saved, op.scaled(0, cpu=reading, python=False, rows=0))
        # The draws of a map can be seen, but a generator or a dataset object often draws at random.
        doubtful = any(one.role in (Role.GENERATOR, Role.SEQUENCE) for one in before)
        text = f"If all up to {call} is the same in every epoch, cache it{_size_in_words(op)}."
        text += " The rate is that of later epochs."
        if moved := [call for one in before if not one.cached for call in one.order]:
            text += f" Move {' and '.join(moved)} after the cache."
        if shuffled and any(one.shared_out for one in before):
            text += " Each rank then keeps one share of the data for good, and shuffles only that."
        before_call = "." if op.inputs and op.role is not Role.READER else "stoker."
        code = f"{before_call}{call}.cache({'' if in_memory else _FAST_FOLDER})"
        code += "".join(f".{call}" for call in moved)
        yield _Idea("cache", op, text, code, rate, _SURE if again and not doubtful else _IF)


def _cores(costs: Costs) -> Iterator[_Idea]:
    bound = (Hold.NATURE, Hold.INLINE, Hold.REFUSAL)
    groups = [n for n, one in enumerate(costs.groups) if one.hold not in bound and not _mostly_waits(costs, n)]
    slow, found = model.bottleneck(costs), model.limits(costs)
    if slow and not slow.serial and (group := costs.groups[slow.group]).cluster:
        doubled = {slow.group: dataclasses.replace(group, width=2 * group.width)}
        rate = model.predicted_rate(costs, costs.with_groups(doubled))
        text = f"{slow.name} keeps the {group.cluster} cluster busy. The rate is for twice as many cores in it."
        command = next(JOIN_COMMANDS[option] for option, name in CLUSTERS.items() if name == group.cluster)
        yield _Idea("cores", slow, text, f"{command}  # on each further machine", rate, _IF)
    if found[-1].seconds < 0.7 * max(limit.seconds for limit in found):
        return

    # Other programs have taken some of these cores, and would not take as much of any more.
    alone = max(costs.seconds * costs.core_share, min(model.modelled_seconds(costs), costs.seconds))
    before, crowded = dataclasses.replace(costs, seconds=alone), costs.core_share < CROWDED

    def rate_with(cores: int) -> float:
        return model.predicted_rate(before, model.widened(dataclasses.replace(before, cores=cores), groups))

    most = max(64, 4 * costs.cores)
    best = rate_with(most)
    cores = bisect.bisect_left(range(most), 0.95 * best, costs.cores + (not crowded), key=rate_with)
    enough = "would keep the trainer fed" if best * costs.step > 0.9 else "would give this rate"
    lack = f"{costs.cores} cannot keep up. {cores}"
    if crowded:
        lack = f"other programs leave {costs.core_share * costs.cores:.1f} of {costs.cores}. With no such load, {cores}"
    option, name = next(iter(CLUSTERS.items()))
    text = f"There are too few cores: {lack} cores {enough}, here or on a {name} cluster."
    yield _Idea("cores", slow, text, f'dataset.loader(executor="{option}")', rate_with(cores), _IF)


def _mostly_waits(costs: Costs, group: int) -> bool:
    return sum(op.idle - op.cpu for op in costs.members[group]) > 0


def _code(costs: Costs) -> Iterator[_Idea]:
    if (op := model.bottleneck(costs)) is None:
        return
    if op.role is Role.RANKS:
        text = "This rank waits for a slower one. Follow the advice in that rank's report."
    elif op.idle > op.cpu:
        text = f"{op.name} mostly waits, as for storage or a lock. Shorten that wait."
        if costs.groups[op.group].hold is Hold.TRIAL:
            text += " More threads did not help."
    else:
        text = f"Make {op.name} cheaper, or give it less to do."
    rate = max(_rate(costs, op.scaled(0.5)), 1 / costs.seconds)
    if op.role in (Role.STACK, Role.OTHER) and rate * costs.seconds < _LEAST_GAIN:
        return  # The user can neither change it nor gain by that.
    yield _Idea("code", op, f"{text} The rate is for half its time.", "", rate, _VAGUE)


# The simpler changes first.
_RULES = (_filling, _generator, _inline, _inner, _held, _filter, _storage, _device, _restart, _batches, _cache, _cores)
