"""The parts of `wigwag.jax`. Only `groups` imports JAX."""
