"""Trains a JAX model to tell whether a point's coordinates have the same sign. JAX takes batches as they are."""

import jax
import numpy as np

import stoker

points = np.random.default_rng(0).normal(size=(2048, 2)).astype(np.float32)
rows = stoker.from_arrays({"point": points, "label": (points[:, 0] * points[:, 1] > 0).astype(np.int64)})
train, test = rows.split([0.9, 0.1])


def logits(weights, points):
    return jax.nn.relu(points @ weights[0]) @ weights[1]


@jax.jit
def step(weights, batch):
    def loss_of(weights):
        chances = jax.nn.log_softmax(logits(weights, batch["point"]))
        return -(chances * jax.nn.one_hot(batch["label"], 2)).sum(1).mean()

    loss, slopes = jax.value_and_grad(loss_of)(weights)
    return jax.tree.map(lambda weight, slope: weight - 0.3 * slope, weights, slopes), loss


weights = [np.random.default_rng(1).normal(0, 0.3, shape).astype(np.float32) for shape in [(2, 32), (32, 2)]]
batches = train.shuffle().batch(64, drop_remainder=True)  # One shape, so that the step is compiled once.
for epoch in range(3):
    for batch in batches:
        weights, loss = step(weights, batch)
    print(f"epoch {epoch}: loss {loss:.3f}")

right = sum(int((logits(weights, batch["point"]).argmax(1) == batch["label"]).sum()) for batch in test.batch(256))
print(f"accuracy {right / len(test):.3f}")
