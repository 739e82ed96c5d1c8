"""`to_tensorflow`: its signature, its length, its epochs and its errors."""

import collections
import dataclasses

import numpy as np
import pytest
from processes import eventually, run_script, stoker_threads

import stoker

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Box:
    size: object


def listed(batches):
    return [np.asarray(batch).tolist() for batch in batches]


def test_nests_strings_and_a_short_last_batch_fit_the_signature(tf):
    def make(n):
        return {"at": Point(np.full(3, n, np.float32), n), "name": f"é{n}", "raw": b"a\0", "box": Box(n > 1)}

    data = stoker.range(41).map(make).batch(2).to_tensorflow()
    assert data.element_spec == {
        "at": Point(tf.TensorSpec([None, 3], tf.float32), tf.TensorSpec([None], tf.int64)),
        "name": tf.TensorSpec([None], tf.string),
        "raw": tf.TensorSpec([None], tf.string),
        "box": {"size": tf.TensorSpec([None], tf.bool)},
    }
    last = list(data.as_numpy_iterator())[-1]
    assert (last["at"].x.tolist(), last["name"].tolist(), last["raw"].tolist()) == (
        [[40] * 3],
        ["é40".encode()],
        [b"a\0"],
    )


def late_and_long():
    """Nothing in its first 300 elements shows that a width can vary."""
    return stoker.from_generator(lambda: (np.ones((2 if n < 300 else 5, 3), np.int32) for n in range(302)))


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: late_and_long().padded_batch(4), [None, None, 3]),
        (lambda: late_and_long().padded_batch(4, [6, 3]), [None, 6, 3]),
        (lambda: late_and_long().padded_batch(4).map(lambda batch: batch[..., 0]), [None, None]),
        (lambda: late_and_long().bucket(len, max_tokens=8), [None, None, 3]),
        (late_and_long, [None, 3]),
        (lambda: stoker.range(99).map(lambda n: np.ones((2, 1 + n % 4, 3))).padded_batch(4), [None, None, None, 3]),
        (lambda: stoker.range(400).map(lambda n: np.ones(1 + n // 398)).batch(2), [None, None]),
        (lambda: stoker.from_arrays(np.ones((99, 2))).batch(4, True).to_device("cpu"), [4, 2]),
        (lambda: stoker.from_arrays(np.ones((9, 2))).shuffle(), [2]),
        (lambda: stoker.from_arrays(np.ones((9, 2))).batch(4, drop_remainder=True), [4, 2]),
    ],
)
def test_an_axis_has_a_size_only_if_it_keeps_it(tf, make, shape):
    data = make().to_tensorflow()
    assert data.element_spec.shape.as_list() == shape
    assert listed(data) == listed(make())


def test_ragged_features_become_ragged_tensors_or_may_be_padded_later(tf, tmp_path):
    rows = [{"ids": np.arange(1 + n % 3), "n": n} for n in range(13)]
    stoker.write_tfrecord(stoker.from_sequence(rows), tmp_path / "a.tfrecord")
    batches = stoker.read_tfrecord(tmp_path / "a.tfrecord", {"ids": stoker.Ragged("int64")}).batch(3)
    got = [row for batch in batches.to_tensorflow() for row in batch["ids"].to_list()]
    assert got == [row["ids"].tolist() for row in rows]
    padded = batches.map(lambda batch: batch["ids"].to_padded()).to_tensorflow()
    assert [batch.shape[1] for batch in padded] == [3, 3, 3, 3, 1]


def test_the_cardinality_is_given_where_it_is_known(tf):
    numbers = stoker.range(10)
    assert len(numbers.batch(3).to_tensorflow().prefetch(1)) == 4
    assert numbers.repeat().to_tensorflow().cardinality() == tf.data.INFINITE_CARDINALITY
    assert numbers.filter(bool).to_tensorflow().cardinality() == tf.data.UNKNOWN_CARDINALITY
    assert list(numbers.take(1).distribute(1, 2).to_tensorflow()) == []


@pytest.mark.parametrize("size", [4, 32])
def test_each_pass_is_the_next_epoch(tf, size):
    dataset = stoker.range(23).shuffle().batch(size)
    data, plain = dataset.to_tensorflow(), dataset.loader()
    assert [listed(data) for _ in range(3)] == [listed(plain) for _ in range(3)]


def test_a_state_resumes_in_the_middle_of_an_epoch(tf):
    dataset = stoker.range(23).shuffle().batch(4)
    data, resumed, plain = dataset.to_tensorflow(), dataset.to_tensorflow(), dataset.loader()
    running = iter(data)
    got = [next(running), next(running)]
    resumed.loader.load_state_dict(data.loader.state_dict())
    assert [listed([*got, *resumed]), listed(resumed)] == [listed(plain), listed(plain)]


@pytest.mark.parametrize("kind", [ValueError, StopIteration, IndexError])
def test_an_error_comes_after_the_good_elements_and_is_not_taken_for_the_end(tf, kind):
    def check(n):
        if n == 70:
            raise kind("seventy is bad")
        return n

    got = []
    with pytest.raises(tf.errors.OpError, match="seventy is bad"):
        got.extend(stoker.from_generator(lambda: range(99)).map(check).to_tensorflow().as_numpy_iterator())
    assert got == list(range(70))


@pytest.mark.parametrize(
    ("late", "message"),
    [
        ({"a": np.ones((2, 3))}, r"\['a'\] has shape \(2, 3\)"),
        ({"a": np.ones((2, 2))}, "is float64"),
        ({"b": 1}, "'b'"),
    ],
)
def test_a_late_element_that_does_not_fit_is_named_and_never_cast(tf, late, message):
    data = stoker.from_generator(lambda: [{"a": np.ones((2, 2), int)}] * 70 + [late]).to_tensorflow()
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        list(data)


def test_a_stated_signature_lets_a_late_element_differ(tf):
    def make(n):
        return {"a": np.ones(2 + n // 70, np.int32), "name": "é", "ids": stoker.RaggedArray([n, 2, 3], [0, 1, 3])}

    rows = stoker.from_generator(lambda: map(make, range(71)))
    specs = {
        "name": tf.TensorSpec([], tf.string),
        "a": tf.TensorSpec([None], tf.int64),
        "ids": tf.RaggedTensorSpec([None, None], tf.int64),
    }
    data = rows.to_tensorflow(output_signature=specs)
    assert data.element_spec == specs
    *_, last = data
    assert (listed(last["a"]), last["name"], last["ids"].to_list()) == ([1, 1, 1], "é", [[70], [2, 3]])
    with pytest.raises(tf.errors.InvalidArgumentError, match="is int32, but TensorFlow was told int8"):
        list(rows.to_tensorflow(output_signature=specs | {"a": tf.TensorSpec([None], tf.int8)}))
    with pytest.raises(stoker.PipelineError, match=r"gives tf.int64 for element\['a'\]"):
        rows.to_tensorflow(output_signature=specs | {"a": tf.int64})


def test_what_has_no_signature_is_refused_at_once(tf):
    with pytest.raises(stoker.DataError, match=r"element\['a'\] holds a set"):
        stoker.range(3).map(lambda n: {"a": {n}}).to_tensorflow()
    with pytest.raises(stoker.StokerError, match="empty"):
        stoker.range(0).to_tensorflow()


def test_a_break_leaves_no_thread(tf):
    before = set(stoker_threads())
    for number, _ in enumerate(stoker.range(9).repeat().map(lambda n: n).batch(2).to_tensorflow()):
        if number == 3:
            break
    assert eventually(lambda: set(stoker_threads()) <= before)


def test_a_script_ends_cleanly_in_the_middle_of_a_pass():
    done = run_script("""
        import stoker
        running = iter(stoker.range(9).repeat().map(lambda n: n).batch(2).to_tensorflow().prefetch(2))
        print(next(running).numpy())
    """)
    assert (done.returncode, done.stdout) == (0, "[0 1]\n")
    assert "Traceback" not in done.stderr
