"""Training steps on a large table, whose cost depends on the batch and not on the table's size.

`select` takes out the rows that a batch uses. Run the model on those rows, and differentiate with
respect to them: that is the table's row-sparse gradient. `sgd` and `adagrad` apply that gradient
to the table. The update is in place under `jax.jit(step, donate_argnums=...)`; without donation JAX
copies the table.
"""

from jaxgpuops._ops.sparse.functions import Rows, adagrad, select, sgd

__all__ = ["Rows", "adagrad", "select", "sgd"]
