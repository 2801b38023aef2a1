"""Device code. It knows nothing of JAX, and is imported as `jaxgpuops._kernels`."""
