import os
import shutil

# Several test processes share one GPU.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if not shutil.which("nvidia-smi"):  # lets the CUDA plugin load without a driver, to compile
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    # The CPU programs here are so small that compiling them takes nearly all the time.
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

import jax

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_default_matmul_precision", "highest")
