"""Shardings over several CPU devices, in processes of their own, since JAX fixes its devices when it starts."""

import os
import socket
import subprocess
import sys

START = """
import sys
import jax, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
import stoker
from stoker import transforms as T

images = np.random.default_rng(0).integers(0, 256, (20, 6, 6, 3), np.uint8)
source = stoker.from_arrays({"image": images, "label": np.arange(20)})
"""

ONE_PROCESS = """
sharding = NamedSharding(jax.make_mesh((2, 2), ("data", "model")), P("data", None))
host = source.map(T.RandomFlip()).batch(8, drop_remainder=True)
for placement in ("host", "device", "auto"):
    pairs = list(zip(host.to_device(sharding, placement=placement).loader(), host.loader(), strict=True))
    assert len(pairs) == 2
    for got, wanted in pairs:
        for name, array in got.items():
            assert len(array.addressable_shards) == 4
            for shard in array.addressable_shards:
                assert len(shard.data) == 4
                np.testing.assert_array_equal(shard.data, wanted[name][shard.index])

got = []
with pytest.raises(stoker.DataError, match=r"batch\\['image'\\] has shape \\(3, 6, 6, 3\\).*drop_remainder"):
    got.extend(source.take(11).batch(4).to_device(sharding))
assert len(got) == 2

ragged, number = stoker.from_sequence([(stoker.RaggedArray([1, 2, 3], [0, 1, 3]), 7)]).to_device(sharding).peek()
assert all(array.is_fully_replicated and len(array.devices()) == 4 for array in (ragged.values, number))

last = jax.devices()[-1]
assert host.map(T.Normalize(0, 1)).to_device(last).peek()["image"].devices() == {last}
"""

TWO_PROCESSES = """
rank = int(sys.argv[2])
address = sys.argv[1]
jax.distributed.initialize(address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address)
sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), P("data"))
host = source.distribute(even="drop").map(T.RandomFlip()).batch(4, drop_remainder=True)
for placement in ("host", "device"):
    pairs = list(zip(host.to_device(sharding, placement=placement).loader(), host.loader(), strict=True))
    assert len(pairs) == 2
    for got, wanted in pairs:
        assert (wanted["label"] % 2 == rank).all()
        for name, array in got.items():
            assert array.shape == (8, *wanted[name].shape[1:])
            assert [shard.index[0].start for shard in array.addressable_shards] == [4 * rank, 4 * rank + 2]
            local = np.concatenate([shard.data for shard in array.addressable_shards])
            np.testing.assert_array_equal(local, wanted[name])

with pytest.raises(stoker.DataError, match="is a scalar"):
    stoker.range(2).to_device(sharding).peek()
with pytest.raises(stoker.StokerError, match="belongs to other processes"):
    source.to_device(jax.devices()[2 - 2 * rank])
"""


def start(code, devices, *arguments):
    flags = {"XLA_FLAGS": f"--xla_force_host_platform_device_count={devices}", "JAX_PLATFORMS": "cpu"}
    flags["JAX_CPU_COLLECTIVES_IMPLEMENTATION"] = "gloo"
    command = [sys.executable, "-c", START + code, *arguments]
    return subprocess.Popen(command, env=os.environ | flags, stderr=subprocess.PIPE, text=True)


def finish(*processes):
    try:
        for process in processes:
            errors = process.communicate(timeout=240)[1]
            assert process.returncode == 0, errors
    finally:
        for process in processes:
            process.kill()
            process.communicate()


def test_each_device_of_a_sharding_gets_its_own_rows_under_every_placement():
    finish(start(ONE_PROCESS, 4))


def test_each_process_gives_its_local_part_of_a_global_array(loopback_only):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    finish(*(start(TWO_PROCESSES, 2, address, str(rank)) for rank in range(2)))
