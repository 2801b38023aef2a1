import os

import pytest


@pytest.fixture(scope="session")
def keras(tmp_path_factory):
    """Keras on JAX. Its first import reads these variables, and writes its settings."""
    os.environ.update(KERAS_BACKEND="jax", KERAS_HOME=str(tmp_path_factory.mktemp("keras")))
    import keras

    return keras
