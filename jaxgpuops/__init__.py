"""Fast, deterministic ops for JAX, on Triton kernels."""

from jaxgpuops._core.table import use_implementation
from jaxgpuops.pooling import adaptive_avg_pool, adaptive_max_pool, avg_pool, max_pool, max_unpool

__version__ = "0.1.0"
