"""What `jaxgpuops.nnx` and `jaxgpuops.linen` share. This file must not import Flax."""

import jax

# How many `linen.intercept` blocks are open. JAX's trace caches have it in their keys, so a trace
# made inside a block is never used outside one, nor the reverse. It is made when jaxgpuops is
# imported, because making it later would cause every jitted function to compile again.
intercept_depth = jax.make_user_context(default_value=0)
