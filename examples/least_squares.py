"""Fits a linear model to data that is spread over the ranks, with NumPy and no torch.

mpirun -np 3 python examples/least_squares.py
"""

import numpy as np
import wigwag

FEATURES, ROWS, STEPS = 8, 1000, 100

with wigwag.Communicator.from_environment() as world:
    truth = np.arange(FEATURES, dtype=np.float64)
    inputs = np.random.default_rng(world.rank).normal(size=(ROWS, FEATURES))  # this rank's rows
    targets = inputs @ truth

    weights = np.random.default_rng().normal(size=FEATURES)
    world.broadcast(weights, root=0)  # so that all ranks start alike
    for _ in range(STEPS):
        gradient = inputs.T @ (inputs @ weights - targets) / ROWS
        world.allreduce(gradient, wigwag.ReduceOp.AVERAGE)  # in place
        weights -= 0.5 * gradient

    if world.rank == 0:
        print(f"{world.size} ranks: weights", *(f"{abs(weight):.3f}" for weight in weights))
