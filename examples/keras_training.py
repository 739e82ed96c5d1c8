"""Trains a Keras model, on any back end, to tell whether a point's coordinates have the same sign."""

import keras
import numpy as np

import stoker

points = np.random.default_rng(0).normal(size=(2048, 2)).astype(np.float32)
rows = stoker.from_arrays({"point": points, "label": (points[:, 0] * points[:, 1] > 0).astype(np.int64)})
train, test = rows.split([0.9, 0.1])

keras.utils.set_random_seed(0)
model = keras.Sequential([keras.layers.Dense(32, "relu"), keras.layers.Dense(2, "softmax")])
model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy", metrics=["accuracy"])

held_out = test.batch(256).to_keras(x="point", y="label")
model.fit(train.shuffle().batch(64).to_keras(x="point", y="label"), validation_data=held_out, epochs=3, verbose=2)
print(f"accuracy {model.evaluate(held_out, verbose=0)[1]:.3f}")
