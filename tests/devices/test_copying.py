"""What `to_device` delivers, and that the rest of a pipeline's promises hold after it."""

import dataclasses
import json
import sys
import threading
from typing import NamedTuple

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from devices_kit import assert_same, home, is_on

import stoker
from stoker.devices import inventory
from stoker.errors import PipelineError


class Pair(NamedTuple):
    left: object
    right: object


@dataclasses.dataclass
class Sample:
    pair: Pair
    fields: dict


def deliver(element, device):
    (delivered,) = stoker.from_sequence([element]).to_device(device)
    return delivered


def values(dataset):
    return [home(batch).tolist() for batch in dataset]


def test_every_kind_of_nest_arrives_with_its_numbers_on_the_device_and_the_rest_as_they_were(device):
    day = np.datetime64("2020-01-02")
    rows = [Sample(Pair(n, np.full(2, n, np.float32)), {"name": f"n{n}", "day": day, "on": (n > 0,)}) for n in range(3)]
    ((batch, valid),) = stoker.from_sequence(rows).batch(3, mask=True).to_device(device)
    assert (type(batch), type(batch.pair)) == (Sample, Pair)
    numbers = (*batch.pair, batch.fields["on"][0], valid)
    assert all(is_on(device, leaf) for leaf in numbers)
    assert_same(numbers, ([0, 1, 2], np.array([[0.0, 0], [1, 1], [2, 2]]), np.arange(3) > 0, np.ones(3, bool)))
    assert batch.fields["name"].tolist() == ["n0", "n1", "n2"]
    assert (batch.fields["day"] == day).all()


def test_a_ragged_array_has_its_values_and_offsets_on_the_device(device):
    words = stoker.RaggedArray(np.array([b"a", b"b"], object), [0, 2])
    got = deliver({"ids": stoker.RaggedArray([5, 6, 7], [0, 1, 3]), "words": words}, device)
    assert is_on(device, got["ids"].values)
    assert is_on(device, got["ids"].offsets)
    assert home(got["ids"]).tolist() == [[5], [6, 7]]
    assert home(got["ids"].lengths).tolist() == [1, 2]
    assert got["words"].tolist() == [[b"a", b"b"]]


def test_lists_from_a_collate_fn_stay_lists_and_their_arrays_move(device):
    def collate(rows):
        return [torch.ones(n + 1) for n in rows], [{"boxes": np.ones((2, 4), np.float32), "id": "x"} for _ in rows]

    ((images, targets),) = stoker.range(2).batch(2, collate_fn=collate).to_device(device)
    assert [home(image).tolist() for image in images] == [[1], [1, 1]]
    assert all(is_on(device, leaf) for leaf in [*images, *(target["boxes"] for target in targets)])
    assert targets[1]["id"] == "x"


def test_read_only_strided_swapped_empty_and_scalar_arrays_keep_their_values(device):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    frozen = np.frombuffer(grid.tobytes(), np.float32)
    odd = (
        frozen,
        grid[::-1, ::2],
        grid.T,
        grid.astype(">f4"),
        grid[:0],
        grid[:1][::-1],
        np.float32(3),
        np.broadcast_to(grid[0], (2, 4)),
    )
    got = deliver(odd, device)
    assert all(is_on(device, leaf) for leaf in got)
    assert_same(got, odd)


@pytest.mark.parametrize("dtype", ["bool", "int8", "uint8", "int16", "uint16", "uint32", "float16", "complex64"])
def test_dtypes_that_the_device_has_are_kept(device, dtype):
    got = home(deliver(np.array([1, 0, 1], dtype), device))
    assert (got.dtype, got.tolist()) == (dtype, [1, 0, 1])


def test_bfloat16_reaches_torch_from_numpy_and_from_torch(gpu):
    got = deliver((np.array([1.5], ml_dtypes.bfloat16), torch.tensor([2.5], dtype=torch.bfloat16)), "cuda")
    assert [(leaf.dtype, leaf.cpu().item()) for leaf in got] == [(torch.bfloat16, 1.5), (torch.bfloat16, 2.5)]


def test_wide_values_that_fit_are_narrowed_for_jax():
    got = deliver((np.array([-(2**31), 7]), np.array([0.5, np.nan, np.inf])), jax.local_devices()[0])
    assert [leaf.dtype for leaf in got] == ["int32", "float32"]
    assert_same(got, ([-(2**31), 7], np.array([0.5, np.nan, np.inf])))


@pytest.mark.parametrize("value", [np.int64(2**31), np.uint64(2**32), np.float64(1e300)])
def test_a_value_that_jax_cannot_hold_is_an_error_that_names_the_field_and_the_fix(value):
    with pytest.raises(stoker.DataError, match=r"batch\['id'\] is .*64, .* does not fit .*jax_enable_x64"):
        deliver({"id": np.array([value])}, jax.local_devices()[0])


def test_rounding_is_warned_of_once_for_each_field():
    with pytest.warns(UserWarning, match=r"batch\['x'\] is float64, .* rounded to float32") as caught:
        list(stoker.from_arrays({"x": np.full(8, 0.1)}).batch(2).to_device(jax.local_devices()[0]).loader(workers=1))
    assert len(caught) == 1


def test_torch_keeps_64_bits():
    assert deliver(np.array([2**63 + 1], np.uint64), "cpu").numpy().tolist() == [2**63 + 1]
    assert deliver(np.array([0.1]), torch.device("cpu")).item() == 0.1


def test_mps_gets_float32_on_the_consumers_thread(monkeypatch):
    threads, to = [], torch.Tensor.to
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "device_count", lambda: 1)
    monkeypatch.setattr(torch.Tensor, "to", lambda t, _: threads.append(threading.current_thread()) or to(t, "cpu"))
    got = list(stoker.from_arrays(np.arange(4.0)).batch(2).to_device("mps"))
    assert [(batch.dtype, batch.tolist()) for batch in got] == [(torch.float32, [0, 1]), (torch.float32, [2, 3])]
    assert set(threads) == {threading.current_thread()}


def test_batches_that_are_kept_never_change_though_the_host_recycles_its_buffers(device):
    dataset = stoker.range(120).map(lambda n: np.full(16384, n, np.float32)).batch(2).to_device(device)
    kept = [batch[1:] for number, batch in enumerate(dataset.loader(memory="4MB")) if number % 3 == 0]
    assert [np.unique(home(view)).tolist() for view in kept] == [[n] for n in range(1, 120, 6)]


def test_writing_to_a_batch_leaves_the_source_alone():
    source = np.zeros((4, 3), np.float32)
    for batch in stoker.from_arrays(source).batch(2).to_device("cpu"):
        batch += 1
    assert not source.any()


def test_epochs_length_count_peek_and_indexing_are_those_of_the_host(device):
    host = stoker.range(10).shuffle(seed=3).batch(4)
    dataset, ours, theirs = host.to_device(device), host.to_device(device).loader(), host.loader()
    assert (len(dataset), len(ours), dataset.count()) == (3, 3, 3)
    assert is_on(device, dataset.peek())
    assert is_on(device, dataset[-1])
    assert_same((dataset.peek(), dataset[-1]), (host.peek(), host[-1]))
    epochs = [values(ours) for _ in range(2)]
    assert epochs == [values(theirs) for _ in range(2)]
    assert epochs[0] != epochs[1]
    assert [values(dataset) for _ in range(2)] == epochs


def test_a_state_is_the_hosts_at_every_step_and_resumes(gpu):
    host = stoker.range(14).shuffle().batch(3)
    whole = values(host.loader())
    with host.loader() as theirs, host.to_device("cuda").loader() as ours:
        for step, _ in enumerate(zip(ours, theirs, strict=True), 1):
            assert ours.state_dict() == theirs.state_dict()
            with host.to_device("cuda").loader() as resumed:
                resumed.load_state_dict(json.loads(json.dumps(ours.state_dict())))
                assert values(resumed) == whole[step:]


def test_states_are_shared_out_to_another_world_size():
    def loader(rank, world):
        return stoker.range(24).distribute(rank, world, even="drop").batch(2).to_device("cpu").loader()

    seen, states = [], []
    for rank in range(2):
        with loader(rank, 2) as first:
            iterator = iter(first)
            seen += values(next(iterator) for _ in range(3))
            states.append(first.state_dict())
    for rank in range(3):
        with loader(rank, 3) as second:
            second.load_state_dict(states)
            seen += values(second)
    assert sorted(n for batch in seen for n in batch) == list(range(24))


def test_even_steps_and_their_padding_reach_the_device(device):
    dataset = stoker.range(7).distribute(1, 2, even="pad").batch(3, mask=True).to_device(device)
    assert len(dataset) == 2
    assert [(home(batch).tolist(), home(valid).tolist()) for batch, valid in dataset] == [
        ([1, 3, 5], [True] * 3),
        ([5], [False]),
    ]


def test_an_error_comes_after_the_good_batches_before_it(device):
    got = []
    with pytest.raises(ZeroDivisionError, match="element 7"):
        got.extend(stoker.range(20).map(lambda n: n + 0 // (n - 7)).batch(2).to_device(device))
    assert values(got) == [[0, 1], [2, 3], [4, 5]]


def test_closing_ends_the_threads_and_a_later_next_raises(gpu):
    before = set(threading.enumerate())
    with stoker.range(4).repeat().batch(2).to_device("cuda").loader() as loader:
        iterator = iter(loader)
        next(iterator), next(iterator)
    with pytest.raises(stoker.StokerError, match="closed"):
        next(iterator)
    for thread in set(threading.enumerate()) - before:
        thread.join(60)
        assert not thread.is_alive()


def test_an_inline_function_is_not_read_ahead_of():
    calls = []
    iterator = iter(stoker.range(9).map(lambda n: calls.append(n) or n, executor="inline").batch(2).to_device("cpu"))
    next(iterator), next(iterator)
    assert calls == [0, 1, 2, 3]


def test_maps_in_processes_feed_the_device():
    with (
        stoker.range(6).map(lambda n: n * n).batch(3).to_device("cpu").loader(executor="processes", workers=1) as loader
    ):
        assert values(loader) == [[0, 1, 4], [9, 16, 25]]


def test_take_skip_shard_repeat_and_prefetch_may_follow():
    dataset = stoker.range(10).batch(2).to_device("cpu").skip(1).prefetch(2).shard(2, 0).repeat(2).take(3)
    assert (len(dataset), values(dataset)) == (3, [[2, 3], [6, 7], [2, 3]])
    assert "batch(2).to_device('cpu').skip(1).shard(2, 0).repeat(2).take(3).prefetch(2)" in repr(dataset)


@pytest.mark.parametrize(
    "follow",
    [
        lambda ds: ds.map(abs),
        lambda ds: ds.take(2).batch(2),
        lambda ds: ds.unbatch(),
        lambda ds: ds.shuffle(),
        lambda ds: ds.cache(),
        lambda ds: ds.ignore_errors(),
        lambda ds: ds.distribute(0, 2),
        lambda ds: ds.to_device("cpu"),
        lambda ds: stoker.zip(stoker.range(3), ds),
    ],
)
def test_any_other_operator_after_it_is_refused_with_what_may_follow(follow):
    with pytest.raises(PipelineError, match=r"cannot follow to_device.*only take, skip, shard, repeat and prefetch"):
        follow(stoker.range(4).to_device("cpu"))


@pytest.mark.parametrize("name", ["cuda:2", "xpu:99", "gpu", "tpu", "meta", ""])
def test_an_absent_device_is_an_error_that_lists_those_present(gpu, name):
    with pytest.raises(PipelineError, match=r"There is no device .* has cpu, cuda:0, cuda:1"):
        stoker.range(4).to_device(name)


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(PipelineError, match=r"but was given 0. The frameworks here are: torch .*, jax"):
        stoker.range(4).to_device(0)
    with pytest.raises(PipelineError, match='"device", "host" or "auto"'):
        stoker.range(4).to_device("cpu", placement="gpu")
    with pytest.raises(PipelineError, match="cannot be device_ok"):
        stoker.range(4).map(abs, seed_globals=True, device_ok=True)


def test_an_absent_framework_is_an_error_that_lists_those_present(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(stoker.StokerError, match=r"torch cannot be imported .* The frameworks here are: jax"):
        stoker.range(4).to_device("cuda")


def test_the_inventory_lists_devices_and_versions(gpu):
    assert {("cuda:1", "Slow GPU"), ("cpu", "")} <= set(inventory.devices("torch"))
    assert len(inventory.devices("jax")) == jax.local_device_count()
    assert inventory.frameworks()["jax"] == jax.__version__
