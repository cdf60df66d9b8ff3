"""Reshards arrays over 8 devices of one process, and prints the groups that Wigwag reads.

With its logging on, XLA prints the groups that it really makes.
"""

import itertools
import random

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from wigwag._jax.replica_groups import groups_in

jax.config.update("jax_num_cpu_devices", 8)
choices = random.Random(0)
for shape in [(8, 1, 1), (2, 4, 1), (4, 2, 1), (2, 2, 2)] * 25:
    devices = choices.sample(jax.devices(), 8)  # so that XLA has seen few of the groups before
    mesh = Mesh(np.reshape(devices, shape), ("x", "y", "z"))

    def any_sharding(mesh: Mesh = mesh) -> NamedSharding:
        axes = choices.sample(mesh.axis_names, 3)
        cuts = sorted(choices.choices(range(4), k=3))
        parts = [tuple(axes[a:b]) or None for a, b in itertools.pairwise([0, *cuts])]
        return NamedSharding(mesh, PartitionSpec(*parts))

    function = choices.choice([lambda a: a, lambda a: a @ a, lambda a: a - a.sum((0, 2))])
    array = jax.device_put(np.ones((8, 8, 8), np.float32), any_sharding())
    compiled = jax.jit(function, out_shardings=any_sharding()).lower(array).compile()
    for group in groups_in(compiled.as_text(), 8):
        print("read", [devices[index].id for index in group], flush=True)
    compiled(array).block_until_ready()
