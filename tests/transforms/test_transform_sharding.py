"""A batch that is split between JAX devices stays split, and gets the values that it would on the host."""

import os
import subprocess
import sys

PROGRAM = """
import jax, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from stoker.transforms import CutMix, Normalize, RandomResizedCrop

batch = {"image": np.random.default_rng(0).random((4, 12, 14, 3), np.float32), "label": np.arange(4)}
element = (batch, np.array([True, True, True, False]))
for kind in (AxisType.Auto, AxisType.Explicit):
    sharding = NamedSharding(jax.make_mesh((2,), ("data",), (kind,)), PartitionSpec("data"))
    for transform in (RandomResizedCrop(8), Normalize([0.4, 0.5, 0.6], 0.2), CutMix(num_classes=4)):
        expected = transform(element, np.random.default_rng(1))[0]
        for name, got in transform(jax.device_put(element, sharding), np.random.default_rng(1))[0].items():
            assert [len(shard.data) for shard in got.addressable_shards] == [2, 2], (kind, transform, name)
            np.testing.assert_allclose(got, expected[name], atol=1e-5)
"""


def test_a_sharded_batch_stays_sharded_and_has_the_hosts_values():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    subprocess.run([sys.executable, "-c", PROGRAM], env=environment, check=True)
