"""Trains a PyTorch model to tell whether a point's coordinates have the same sign."""

import numpy as np
import torch

import stoker

points = np.random.default_rng(0).normal(size=(2048, 2)).astype(np.float32)
rows = stoker.from_arrays({"point": points, "label": (points[:, 0] * points[:, 1] > 0).astype(np.int64)})
train, test = rows.split([0.9, 0.1])

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(2, 32), torch.nn.ReLU(), torch.nn.Linear(32, 2))
optimizer = torch.optim.Adam(model.parameters(), 0.02)

batches = train.shuffle().batch(64).to_torch()
for epoch in range(3):
    for batch in batches:
        loss = torch.nn.functional.cross_entropy(model(batch["point"]), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.3f}")

right = sum(int((model(batch["point"]).argmax(1) == batch["label"]).sum()) for batch in test.batch(64).to_torch())
print(f"accuracy {right / len(test):.3f}")
