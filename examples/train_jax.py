#!/usr/bin/env python3
"""Trains a small network with data parallelism in JAX, on Wigwag and on Gloo, and compares the two.

    python examples/train_jax.py [--ranks 3] [--steps 50]

It starts its own processes. The only line that differs between the runs is `wigwag.jax.enable()`.
"""

import argparse
import multiprocessing
import socket
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import wigwag.jax

FEATURES, HIDDEN, BATCH = 16, 64, 32  # BATCH is each rank's share
TOLERANCE = 1e-5  # the libraries add the ranks' gradients in different orders


def loss_of(weights: Any, inputs: Any, targets: Any) -> Any:
    predictions = jnp.tanh(inputs @ weights["hidden"]) @ weights["output"]
    return jnp.mean((predictions - targets) ** 2)


def step(weights: Any, inputs: Any, targets: Any) -> Any:
    """The batch is sharded and the weights are not, so XLA sums the gradients over the ranks."""
    loss, gradients = jax.value_and_grad(loss_of)(weights, inputs, targets)
    return jax.tree.map(lambda old, gradient: old - 0.05 * gradient, weights, gradients), loss


def train(library: str, port: int, rank: int, ranks: int, steps: int) -> tuple[list[float], Any]:
    if library == "wigwag":
        wigwag.jax.enable()
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        ranks,
        rank,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("batch",))
    sharded = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("batch"))
    shared, own = np.random.default_rng(0), np.random.default_rng(1 + rank)
    truth = shared.standard_normal(FEATURES, np.float32) / 4
    weights = {
        "hidden": shared.standard_normal((FEATURES, HIDDEN), np.float32) / 4,
        "output": shared.standard_normal(HIDDEN, np.float32) / 8,
    }
    compiled_step, losses = jax.jit(step), []
    for _ in range(steps):
        inputs = own.standard_normal((BATCH, FEATURES), np.float32)
        batch = jax.make_array_from_process_local_data(sharded, (inputs, np.sin(inputs @ truth)))
        weights, loss = compiled_step(weights, *batch)
        losses.append(float(loss))
    flat = np.concatenate([np.ravel(array) for array in weights.values()])
    jax.distributed.shutdown()
    return losses, flat


def run_job(library: str, ranks: int, steps: int) -> list[tuple[list[float], Any]]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ProcessPoolExecutor(ranks, multiprocessing.get_context("spawn")) as pool:
        runs = [pool.submit(train, library, port, rank, ranks, steps) for rank in range(ranks)]
        return [run.result() for run in runs]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--steps", type=int, default=50)
    args = parser.parse_args()
    if args.ranks < 2 or args.steps < 1:
        parser.error("it takes at least 2 ranks and 1 step")

    ours, gloo = (run_job(library, args.ranks, args.steps) for library in ("wigwag", "gloo"))
    for library, ((losses, _), *_) in (("wigwag", ours), ("gloo", gloo)):
        print(f"{library:>6}: loss {losses[0]:.6f} at first, {losses[-1]:.6f} at last")
    difference = max(np.abs(weights - gloo[0][1]).max() for _, weights in ours)
    matches = difference <= TOLERANCE
    print(f"{'ok' if matches else 'FAILED'}: the weights differ by at most {difference:.1e}")
    return 0 if matches else 1


if __name__ == "__main__":
    sys.exit(main())
