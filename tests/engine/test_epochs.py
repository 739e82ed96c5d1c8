"""Which epoch a pass is."""

import itertools

import pytest

import stoker


def epochs(dataset, count):
    with dataset.loader() as loader:
        return [list(loader) for _ in range(count)]


@pytest.fixture(params=[None, 30], ids=["full", "buffered"])
def shuffled(request):
    return stoker.range(50).shuffle(request.param)


def test_each_pass_is_the_next_epoch_and_set_epoch_picks_one(shuffled):
    first, second, third = epochs(shuffled, 3)
    assert first != second != third
    with shuffled.loader() as loader:
        loader.set_epoch(2)
        assert (loader.epoch, list(loader), loader.epoch) == (2, third, 3)
        loader.set_epoch(0)
        assert [list(loader), list(loader)] == [first, second]


def test_a_pass_counts_from_its_second_element(shuffled):
    first, second, third = epochs(shuffled, 3)
    for source in (shuffled.loader(), shuffled):
        assert next(iter(source)) == next(iter(source)) == first[0]
        assert list(source) == first
        assert list(itertools.islice(source, 2)) == second[:2]
        assert list(source) == third


def test_a_pass_of_one_element_counts_at_its_end():
    draws = stoker.range(1).random_map(lambda n, rng: rng.random())
    assert list(draws) != list(draws)


def test_a_dataset_built_anew_each_epoch_still_reshuffles(shuffled):
    expected = epochs(shuffled, 3)
    assert [[n for batch in shuffled.batch(8) for n in batch] for _ in range(3)] == expected


def test_looking_uses_epoch_0_and_counts_nothing():
    shuffled = stoker.range(50).shuffle()
    first, second = epochs(shuffled, 2)
    assert list(shuffled) == first
    assert (shuffled.peek(), shuffled[7], shuffled.filter(bool).count()) == (first[0], first[7], 49)
    assert list(shuffled) == second


def test_reshuffling_can_be_turned_off():
    for size in (None, 30):
        first, second = epochs(stoker.range(50).shuffle(size, reshuffle_each_iteration=False).repeat(2), 2)
        assert first == second == first[:50] * 2 != list(range(50)) * 2


def test_a_glance_in_mid_pass_leaves_the_state_alone(shuffled):
    with shuffled.loader() as loader:
        elements = iter(loader)
        list(itertools.islice(elements, 10))
        state = loader.state_dict()
        next(iter(loader))
        assert loader.state_dict() == state
        assert loader.epoch == 0


def test_draws_never_repeat_across_elements_passes_epochs_or_stages():
    def draw(drawn, rng):
        return [*drawn, rng.integers(2**62), rng.spawn(1)[0].integers(2**62)]

    dataset = stoker.from_sequence([[]] * 20).random_map(draw).repeat(2).random_map(draw).repeat(2)
    drawn = [value for epoch in epochs(dataset, 3) for element in epoch for value in element]
    assert len(set(drawn)) == len(drawn) == 20 * 4 * 3 * 4


def test_draws_follow_the_element_and_not_its_place():
    def draw(n, rng):
        return n, rng.random()

    plain = dict(stoker.range(30).random_map(draw))
    assert dict(stoker.range(30).shuffle().map(abs).random_map(draw)) == plain
    assert dict(stoker.range(30).random_map(draw, seed=1)) != plain


def test_skip_after_a_reshuffle_warns_of_a_leak():
    with pytest.warns(UserWarning, match="leaks"):
        stoker.range(9).shuffle().map(abs).skip(3)
    fixed = stoker.range(9).shuffle(reshuffle_each_iteration=False)
    assert sorted([*fixed.take(3), *fixed.skip(3)]) == list(range(9))
