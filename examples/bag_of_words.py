"""Tells which standard package a docstring is from, with a row-sparse embedding bag."""

import ast
import hashlib
import re
import sysconfig
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo

PACKAGES = ["asyncio", "email", "importlib", "logging", "unittest", "xml"]
BUCKETS, LENGTH, BATCH = 2**20, 48, 64


def load():
    """Each docstring's hashed words, padded with -1, and its package. Shuffled."""
    documents = {}
    for label, package in enumerate(PACKAGES):
        for file in sorted((Path(sysconfig.get_path("stdlib")) / package).rglob("*.py")):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    words = re.findall("[a-z]+", (ast.get_docstring(node) or "").lower())[:LENGTH]
                    documents[tuple(zlib.crc32(word.encode()) % BUCKETS for word in words)] = label
    rows = [
        [*words, *[-1] * (LENGTH - len(words)), label]
        for words, label in documents.items()
        if len(words) >= 8
    ]
    rows = np.random.default_rng(0).permutation(np.array(rows, np.int32))
    return rows[:, :-1], rows[:, -1]


def predict(table, words):
    return jgo.embedding_bag(table, words, combiner="mean", ignore_index=-1)


@jax.jit(donate_argnums=(0, 1))
def step(table, accumulator, words, labels):
    rows = jgo.sparse.select(table, words, ignore_index=-1)
    gradient = jax.grad(
        lambda values: jgo.cross_entropy(predict(values, rows.indices), labels, reduction="mean")
    )(rows.values)
    return jgo.sparse.adagrad(table, accumulator, rows, gradient, learning_rate=1.0)


def main():
    words, labels = load()
    trained = len(words) * 4 // 5 // BATCH * BATCH
    table, accumulator = jnp.zeros((BUCKETS, len(PACKAGES))), jnp.zeros(BUCKETS)
    for epoch in range(1, 9):
        for batch in np.arange(trained).reshape(-1, BATCH):
            table, accumulator = step(table, accumulator, words[batch], labels[batch])
        accuracy = np.mean(predict(table, words[trained:]).argmax(1) == labels[trained:])
        print(f"epoch {epoch}: held-out accuracy {accuracy:.1%}")
    digest = hashlib.sha256(np.asarray(table)).hexdigest()[:16]
    print(f"The table's bits, the same on every run on this device: {digest}")
    return accuracy, digest


if __name__ == "__main__":
    main()
