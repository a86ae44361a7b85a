"""A stand-in for a training run, with no torch: its loss is a recipe's level plus seeded noise."""

import random
import sys

seed = int(sys.argv[1])
level = 3.0
depth = 0.0
width = 0.0
extra = 0.0
loss = (
    level
    - depth
    - width
    - extra
    + random.Random(seed).gauss(0, 0.03)
    + sum(map(float, sys.argv[2:]))
)
print(f"train_loss: 0.1\nstep 9 | loss: {loss:.5f}")
with open("result.txt", "w") as file:
    file.write(str(loss))
