"""Random pipelines give the same elements and errors, and resume alike, with `to_device` and without."""

from random import Random

import pytest
from programs import build, loader_of, random_program, random_settings, through_json, total

import stoker


def as_number(element):
    return total(element) % 1000


def triple(x):
    return x * 3


def add_one(x):
    return x + 1


def steps(loader):
    """Each element with the state after it, and last the type of any error."""
    seen = []
    try:
        seen.extend((batch.tolist(), through_json(loader.state_dict())) for batch in loader)
    except (stoker.StokerError, ArithmeticError, LookupError, ValueError) as error:
        seen.append((type(error), None))
    return seen


@pytest.mark.filterwarnings("ignore:skip.. after a shuffle")
@pytest.mark.parametrize(("placement", "first"), [("device", 0), ("host", 20), ("auto", 40)])
def test_no_placement_changes_the_elements_or_the_errors_and_states_load_across_it(placement, first, tmp_path):
    for random in map(Random, range(first, first + 20)):
        program = random_program(random)
        host = build(program, str(tmp_path)).map(as_number).map(triple, device_ok=True)
        host = host.batch(random.randint(1, 4)).map(add_one, device_ok=True)
        follow = random.choice([lambda ds: ds, lambda ds: ds.skip(1), lambda ds: ds.repeat(2), lambda ds: ds.take(3)])
        dataset = follow(host.to_device("cpu", placement=placement))
        with follow(host).loader() as theirs, loader_of(dataset, **random_settings(random)) as ours:
            wanted, got = steps(theirs), steps(ours)
        assert batches(got) == batches(wanted), program
        for saved, other in ((got, follow(host)), (wanted, dataset)) if len(wanted) > 1 else ():
            with other.loader() as resumed:
                resumed.load_state_dict(saved[step := random.randrange(len(saved) - 1)][1])
                assert batches(steps(resumed)) == batches(wanted[step + 1 :]), program


def batches(seen):
    return [batch for batch, _ in seen]
