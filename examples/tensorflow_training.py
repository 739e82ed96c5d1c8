"""Trains a TensorFlow model to tell whether a point's coordinates have the same sign."""

import numpy as np
import tensorflow as tf

import stoker

points = np.random.default_rng(0).normal(size=(2048, 2)).astype(np.float32)
rows = stoker.from_arrays({"point": points, "label": (points[:, 0] * points[:, 1] > 0).astype(np.int64)})
train, test = rows.split([0.9, 0.1])

rng = np.random.default_rng(1)
weights = [tf.Variable(rng.normal(0, 0.3, shape), dtype=tf.float32) for shape in [(2, 32), (32, 2)]]
batches = train.shuffle().batch(64).to_tensorflow()


def logits(points):
    return tf.nn.relu(points @ weights[0]) @ weights[1]


@tf.function(input_signature=[batches.element_spec], autograph=False)
def step(batch):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(batch["label"], logits(batch["point"])))
    for weight, slope in zip(weights, tape.gradient(loss, weights), strict=True):
        weight.assign_sub(0.3 * slope)
    return loss


for epoch in range(3):
    losses = [step(batch) for batch in batches]
    print(f"epoch {epoch}: loss {np.mean(losses):.3f}")

right = sum(np.sum(tf.argmax(logits(batch["point"]), 1) == batch["label"]) for batch in test.batch(64).to_tensorflow())
print(f"accuracy {right / len(test):.3f}")
