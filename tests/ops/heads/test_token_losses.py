"""A function that is passed to an op is traced in that call, and only then."""

import dataclasses
import gc
import weakref
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from jaxgpuops._ops.heads import operands
from tests.cases.heads import token_loss
from tests.support import SMALL_BLOCKS, needs_devices, on_every_implementation, right_answer, run

_normal = np.random.default_rng(0).standard_normal
X, KERNEL = _normal((12, 8), np.float32), _normal((8, 20), np.float32) / 2
LABELS = np.int32([3, 0, -100, 19, 7, 7, 1, -100, 2, 11, 5, 4])
NLL = -jax.nn.log_softmax(X @ KERNEL)[np.arange(12), LABELS % 20] * (LABELS >= 0)


def total(loss, *extras, x=X, **options):
    return jgo.linear_token_loss(loss, x, KERNEL, LABELS, *extras, reduction="sum", **options)[0]


@on_every_implementation
def test_each_loss_of_a_loop_keeps_its_own_factor(implementation):
    def losses():
        how = dict(implementation=implementation)
        return [total(lambda s: -w * s.log_prob, **how) for w in (1.0, 0.5, 0.25)]  # noqa: B023

    assert_close(jax.jit(losses)(), [w * NLL.sum() for w in (1.0, 0.5, 0.25)])


def test_losses_that_differ_only_in_a_custom_derivative():
    def of_slope(x, slope):
        reversal = jax.custom_jvp(lambda value: value)
        reversal.defjvps(lambda tangent, *_: slope[0] * tangent)
        return total(lambda s: reversal(-s.log_prob), x=x)

    def both(x):
        slope = [1.0]
        first = of_slope(x, slope)
        slope[0] = -3.0
        return first + of_slope(x, slope)

    plain = jax.grad(lambda x: total(lambda s: -s.log_prob, x=x))(X)
    assert_close(jax.jit(jax.grad(both))(X), -2 * plain)


def test_losses_that_differ_only_in_an_option_of_another_op():
    for epsilon in (1.0, 3.0):
        found = total(lambda s, e=epsilon: jgo.rms_norm(-s.log_prob[None], epsilon=e)[0])
        assert_close(found, (NLL / np.sqrt(NLL**2 + epsilon)).sum())


class Module(nnx.Module):
    def __init__(self):
        self.factor = nnx.Param(jnp.float32(1))

    def __call__(self, stats):
        return -self.factor[...] * stats.log_prob


@dataclasses.dataclass
class Settings:
    factor: float = 1.0

    def __call__(self, stats):
        return -self.factor * stats.log_prob


def test_a_loss_whose_state_changes_between_eager_calls():
    module, settings = Module(), Settings()
    for factor in (1.0, 3.0):
        module.factor[...], settings.factor = jnp.float32(factor), factor
        for loss in (module, settings, settings.__call__):
            assert_close(total(loss), factor * NLL.sum())
    assert_close(nnx.grad(lambda loss: total(loss))(module).factor[...], NLL.sum())


def test_an_equal_loss_is_not_compiled_again(monkeypatch):
    traces, layer = [], operands.layer
    monkeypatch.setattr(operands, "layer", lambda *a: traces.append(a) or layer(*a))
    for factor in map(jnp.float32, (1, 2, 3)):
        found = total(lambda s, factor=factor: factor * jax.nn.relu(-1.0 * s.log_prob))
        assert_close(found, factor * NLL.sum())
    assert len(traces) == 1


def test_a_module_is_not_kept_alive():
    module = Module()
    reference = weakref.ref(module)
    total(module)
    del module
    gc.collect()
    assert reference() is None


def test_a_tracer_that_is_closed_over_does_not_leak():
    with jax.checking_leaks():
        slope = jax.jit(jax.grad(lambda w: total(lambda s: -w * s.log_prob)))(2.0)
    assert_close(slope, NLL.sum())


@on_every_implementation
@pytest.mark.parametrize("kind", ["threefry2x32", "rbg"])
def test_prng_keys_as_extras_and_closed_over(kind, implementation):
    key = jax.random.key(0, impl=kind)
    keys = jax.random.split(key, len(LABELS))
    # The bits of "rbg" depend on how it is mapped, so the loss reads the keys themselves.
    number = lambda key: jax.random.key_data(key)[..., -1] % 7  # noqa: E731

    def loss(stats, own):
        assert own.dtype == key.dtype
        return -stats.log_prob * (number(own) + number(jax.random.fold_in(key, 1)))

    with jgo.extend.tuning(SMALL_BLOCKS):
        value, _ = jax.value_and_grad(
            lambda x: total(loss, keys, x=x, implementation=implementation)
        )(X)
    assert_close(value, (NLL * (number(keys) + number(jax.random.fold_in(key, 1)))).sum())


def test_a_loss_without_a_reverse_mode_has_a_value():
    def halved(stats):
        start = jax.nn.relu(-stats.log_prob)
        return jax.lax.while_loop(lambda value: value > 1, lambda value: value / 2, start)

    expected = NLL / 2 ** np.ceil(np.log2(np.maximum(NLL, 1)))
    assert_close(total(halved), expected.sum())


@on_every_implementation
@pytest.mark.parametrize("rows", [12, 4], ids=["saves the kernel's gradient", "saves the logits'"])
@pytest.mark.parametrize("factor", [2.0**-15, 2.0**-24, 2.0**13])
def test_a_factor_inside_a_float16_loss(factor, rows, implementation):
    def scaled(head, x, kernel):
        return head(lambda s: -factor * s.log_prob, x, kernel, LABELS[:rows]) / factor

    ours = partial(scaled, lambda *a: jgo.linear_token_loss(*a, reduction="mean")[0])
    stock = partial(scaled, lambda f, x, w, y: token_loss(f, x @ w, y, reduction="mean")[0])
    args = X[:rows].astype(np.float16), KERNEL.astype(np.float16)
    actual = run(ours, *args, implementation=implementation)
    assert_close(actual, right_answer(stock, *args), 4e-3)


def test_a_schedule_whose_state_changes_between_eager_updates():
    rate = [1.0]
    collection = jgo.tables.Collection(
        {"t": jgo.tables.Table(4, 1)},
        {"f": jgo.tables.Feature("t")},
        jgo.tables.sgd(lambda step: rate[0]),
    )
    state = collection.from_arrays({"t": np.zeros((4, 1), np.float32)})
    for rate[0] in (1.0, 0.25):
        state = collection.update(state, {"f": np.int32([2])}, {"f": jnp.ones((1, 1))})
    assert_close(collection.to_arrays(state)["t"][:, 0], np.float32([0, 0, -1.25, 0]))


@needs_devices
@pytest.mark.parametrize("kinds", [("Explicit", "Explicit"), ("Auto", "Auto"), ("Manual", "Auto")])
def test_a_loss_that_closes_over_a_tracer_on_a_mesh(kinds):
    def summed(x, labels, factors):
        def loss(stats):
            scaled = jnp.clip(-stats.log_prob * factors[0], max=9) * jnp.ones_like(factors[1])
            chosen = jax.lax.cond(scaled > 5, jnp.sin, jnp.cos, scaled)
            return jax.nn.softplus(factors[1] * chosen) + jax.nn.relu(factors - scaled).sum()

        return jgo.linear_token_loss(loss, x, KERNEL, labels, reduction="sum")[0]

    args, specs = (X, LABELS, np.float32([2, 3])), (jax.P("x"), jax.P("x"), jax.P())
    function, expected = summed, run(summed, *args)
    if kinds[0] == "Manual":
        whole = lambda *arrays: jax.lax.psum(summed(*arrays), "x")  # noqa: E731
        function = jax.shard_map(whole, in_specs=specs, out_specs=jax.P(), axis_names={"x"})
    types = tuple(getattr(jax.sharding.AxisType, k.replace("Manual", "Auto")) for k in kinds)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), types)):
        assert_close(run(function, *map(jax.device_put, args, specs)), expected)


def _reversed_by(kind, factor):
    """A loss with a custom rule, whose gradient is `factor` times that of `-log_prob`."""
    if kind == "argument":
        of_both = jax.custom_vjp(lambda value, _: value)
        of_both.defvjp(lambda v, f: (of_both(v, f), f), lambda f, slope: (f * slope, None))
        return lambda stats: of_both(-stats.log_prob, factor)
    if kind == "in a jvp":
        function = jax.custom_jvp(lambda value: value)
        function.defjvps(lambda tangent, *_: factor * tangent)
    else:
        primal = (lambda v: v + 0 * factor) if kind == "in every part" else (lambda v: v)
        function = jax.custom_vjp(primal)
        function.defvjp(lambda v: (primal(v), None), lambda _, slope: (factor * slope,))
    return lambda stats: function(-stats.log_prob)


NLL_GRADIENT = (
    (jax.nn.softmax(X @ KERNEL) - np.eye(20)[LABELS % 20]) * (LABELS >= 0)[:, None]
) @ KERNEL.T


@needs_devices
@pytest.mark.parametrize(
    "kind, mesh",
    [
        ("argument", "Explicit"),
        ("in a vjp", "Explicit"),
        ("in a jvp", "Explicit"),
        ("in every part", "Auto"),
        ("in a vjp", "Manual"),
    ],
)
def test_a_custom_rule_that_reads_a_tracer_on_a_mesh(kind, mesh):
    def summed(x, labels, factor):
        loss = _reversed_by(kind, factor)
        return jgo.linear_token_loss(loss, x, KERNEL, labels, reduction="sum")[0]

    args, specs, function = (X, LABELS, np.float32(-3)), (jax.P("x"), jax.P("x"), jax.P()), summed
    if mesh == "Manual":
        whole = lambda *arrays: jax.lax.psum(summed(*arrays), "x")  # noqa: E731
        function = jax.shard_map(whole, in_specs=specs, out_specs=jax.P())
    axis_type = getattr(jax.sharding.AxisType, mesh.replace("Manual", "Auto"))
    with jax.set_mesh(jax.make_mesh((4,), ("x",), (axis_type,))):
        found = jax.jit(jax.value_and_grad(function))(*map(jax.device_put, args, specs))
    assert_close(found, (NLL.sum(), -3 * NLL_GRADIENT), slack=10)


def test_a_custom_vjp_whose_variable_changes_before_the_program_is_lowered():
    def both(x):
        slope, function = [1.0], jax.custom_vjp(lambda value: value)
        function.defvjp(lambda v: (v, None), lambda _, g: (slope[0] * g,))
        first = total(lambda s: function(-s.log_prob), x=x)
        slope[0] = -3.0
        return first + total(lambda s: function(-s.log_prob), x=x)

    assert_close(jax.jit(jax.grad(both))(X), -2 * NLL_GRADIENT, slack=10)


def test_the_gradient_of_aux_follows_a_custom_vjp():
    def summed(x, factor):
        loss = _reversed_by("in a vjp", factor)
        both = lambda stats: (stats.entropy, loss(stats))  # noqa: E731
        return jgo.linear_token_loss(both, x, KERNEL, LABELS, reduction="sum", has_aux=True)[
            2
        ].sum()

    assert_close(jax.jit(jax.grad(summed))(X, -3.0), -3 * NLL_GRADIENT, slack=10)


def test_no_silent_zero_for_an_array_that_a_custom_vjp_closes_over():
    with pytest.raises(TypeError, match="pass it as an argument of the custom_vjp"):
        jax.jit(jax.grad(lambda factor: total(_reversed_by("in every part", factor))))(2.0)
