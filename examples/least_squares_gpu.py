"""Fits a linear model to data that is spread over the ranks' GPUs, with CuPy and no torch.

mpirun -np 3 python examples/least_squares_gpu.py
"""

import cupy as cp
import numpy as np
import wigwag

FEATURES, ROWS, STEPS = 8, 1000, 100

with wigwag.Communicator.from_environment() as world:
    cp.cuda.Device(world.rank % cp.cuda.runtime.getDeviceCount()).use()  # ranks may share a GPU
    random = np.random.default_rng(world.rank)
    inputs = cp.asarray(random.normal(size=(ROWS, FEATURES)))  # this rank's rows
    targets = (inputs * cp.arange(FEATURES)).sum(axis=1)

    weights = cp.asarray(random.normal(size=FEATURES))
    world.broadcast(weights, root=0)  # so that all ranks start alike
    for _ in range(STEPS):
        errors = (inputs * weights).sum(axis=1) - targets
        gradient = (inputs.T * errors).mean(axis=1)
        world.allreduce(gradient, wigwag.ReduceOp.AVERAGE)  # runs after the kernels above
        weights -= 0.5 * gradient

    if world.rank == 0:
        print(f"{world.size} ranks: weights", *(f"{abs(weight):.3f}" for weight in weights.get()))
