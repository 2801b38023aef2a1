"""What `jgo.tune` chooses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._checks.samples import samples
from jaxgpuops._tuning import search, stopwatch
from jaxgpuops._tuning.agreement import Expected
from jaxgpuops._tuning.alone import bench_for
from jaxgpuops._tuning.passes import DEFAULT, PLAIN_REFERENCE
from jaxgpuops._tuning.step import Step
from tests.support import needs_devices, on_both_backends
from tests.tuning import toy_ops
from tests.tuning.toy_ops import broken, doubling, marked, slow, with_gradient, wrong, x


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    monkeypatch.setattr(stopwatch, "time", toy_ops.Clock)


def tune(*args, **options):
    return jgo.tune(*args, progress=False, **options)


@needs_devices
def test_it_takes_the_fastest_backend_that_is_right():
    op = doubling("mixed", slow, cpu=slow, broken=broken, fast=marked, wrong=wrong)
    step = jax.jit(op)
    tuning = tune(step, x)
    (call,) = tuning.calls
    assert (call.op, call.arguments, call.backend) == ("mixed", "x: f32[8,12]", "fast")
    assert '"wrong" is not used' in str(tuning) and "1 of the 96 values of y" in str(tuning)
    assert '"broken" is not used' in str(tuning) and "no such device" in str(tuning)
    with tuning:
        np.testing.assert_array_equal(step(x), marked(x))
        np.testing.assert_array_equal(op(x), marked(x))
        np.testing.assert_array_equal(op(x[:4]), 2 * x[:4])  # another shape keeps the default
        np.testing.assert_array_equal(op(x, implementation="xla"), 2 * x)
    np.testing.assert_array_equal(step(x), 2 * x)


@needs_devices
def test_a_slow_default_gives_way_to_jnp_and_a_fast_one_stays():
    loses, wins = doubling("loses", cpu=slow), doubling("wins", slow, cpu=marked)

    def step(x):
        return wins(jax.lax.scan(lambda x, _: (loses(x), None), x, length=2)[0])

    calls = {call.op: call for call in tune(step, x).calls}
    assert (calls["loses"].backend, calls["loses"].count) == ("xla", 2)
    assert (calls["wins"].backend, calls["wins"].count) == (None, 1)
    assert calls["loses"].gain < 0 < calls["loses"].saved and calls["loses"].cost >= 0.04


@needs_devices
@pytest.mark.parametrize(
    "passes, problem",
    [
        (wrong, "forward pass disagrees"),
        (lambda x: jnp.where(x > 1.7, jnp.nan, 2 * x), "forward pass disagrees"),
        ((marked, lambda cotangent, outputs, x: 3 * cotangent), "backward pass disagrees"),
    ],
    ids=["value", "nan", "gradient"],
)
def test_a_wrong_default_is_reported_and_gets_the_reference(passes, problem):
    step = with_gradient(doubling("faulty", cpu=passes))
    with pytest.warns(UserWarning, match=problem):
        tuning = tune(step, x)
    assert problem in str(tuning)
    with tuning:
        assert_close(step(x), (np.sin(2.0 * x).sum(), 2 * np.cos(2.0 * x)))


@needs_devices
def test_evaluation_does_not_run_a_kernel_that_training_found_wrong():
    op = jgo.extend.define_op(
        "saving",
        lambda x: {"y": 2 * x, "saved": x + 1},
        axes="x: ... -> y: ..., saved: ...",
        cpu=lambda x: {"y": wrong(x), "saved": x + 1},
    )
    with pytest.warns(UserWarning, match="disagrees"):
        tuning = tune(with_gradient(op), x)
    with tuning:
        np.testing.assert_array_equal(op(x), 2 * x)


@needs_devices
def test_a_wrong_default_is_replaced_even_if_a_later_pass_cannot_be_checked(monkeypatch):
    def short_of_memory(recorded):
        if recorded.pass_.call.direction == "backward":
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return bench_for(recorded)

    monkeypatch.setattr(search, "bench_for", short_of_memory)
    with pytest.warns(UserWarning, match="disagrees"):
        (call,) = tune(with_gradient(doubling("large", cpu=wrong)), x).calls
    assert call.backend == "xla" and "Out of memory" in call.notes[0]


@needs_devices
def test_a_call_with_its_own_implementation_keeps_it():
    op = doubling("chosen", cpu=lambda x: toy_ops.slowly(marked(x)))

    def step(x):
        return op(x), op(x, implementation="cpu")

    with tune(step, x):
        np.testing.assert_array_equal(step(x), [2 * x, marked(x)])


def test_an_op_may_take_a_key():
    def noisy(x, key):
        return x + jax.random.uniform(key, x.shape)

    op = jgo.extend.define_op("noisy", noisy, axes="x: _ _, key: -> y: _ _")
    with tune(op, x, key := jax.random.key(3)) as tuning:
        assert_close(op(x, key), noisy(x, key))
    assert tuning.calls[0].cost and not tuning.calls[0].notes


@needs_devices
def test_settings_that_fail_or_are_wrong_are_passed_over():
    op = doubling("tiled", lambda x: toy_ops.slowly(2 * x, 0.03), cpu=toy_ops.by_tile)
    tuning = tune(op, x)
    assert [tuned.settings for tuned in tuning.calls[0].passes] == [{"toy.tile": 8}]
    assert "forward toy.tile=8" in str(tuning)
    with tuning:
        tuned = op(x)
        with jgo.extend.tuning({"tile": 16}), pytest.warns(UserWarning, match="other"):
            np.testing.assert_array_equal(op(x), 2 * x * (1 + 2**-19))
    np.testing.assert_array_equal(tuned, 2 * x * (1 + 2**-20))


@needs_devices
def test_it_stops_at_the_time_limit_and_says_what_is_left(capsys):
    tuning = jgo.tune(doubling("late", cpu=slow), x, seconds=1e-3)
    assert "The time ran out before it was checked" in str(tuning)
    assert tuning.calls[0].backend is None and "recording" in capsys.readouterr().err


@pytest.mark.parametrize(
    "challenger, is_won",
    [([0.94] * 11, True), ([0.96] * 11, False), ([0.5, 0.5, 1.1] * 4, False)],
    ids=["ahead", "within the margin", "by luck"],
)
def test_a_challenger_must_win_by_the_margin_and_steadily(monkeypatch, challenger, is_won):
    monkeypatch.setattr(stopwatch, "_warmed_up", lambda times: iter(times).__next__)
    assert stopwatch.race([1.0] * 11, challenger, 0.05).is_won == is_won


def test_arguments_are_neither_mutated_nor_donated():
    layer = nnx.Linear(12, 12, rngs=nnx.Rngs(0))
    model = nnx.Sequential(layer, layer)  # with tied weights
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit(static_argnums=4, donate_argnums=2)
    def step(model, optimizer, x, counter, name):
        optimizer.update(model, nnx.grad(lambda m: getattr(jgo, name)(m(x)).sum())(model))
        counter[...] += 1

    kernel, given, counter = np.array(layer.kernel[...]), jnp.array(x), jax.new_ref(0)
    tuning = tune(step, model, optimizer, given, counter, "tanh")
    # The step returns nothing, and its backward pass is found all the same.
    assert any("backward" in tuned.name for tuned in tuning.calls[0].passes)
    np.testing.assert_array_equal(layer.kernel[...], kernel)
    assert not given.is_deleted() and counter[...] == optimizer.step[...] == 0


@needs_devices
@pytest.mark.parametrize("kind", ["Auto", "Explicit", "Manual"])
def test_on_a_mesh_it_tunes_one_device_s_share(kind):
    op = doubling("split", cpu=wrong)
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Explicit"))
    mesh, spec = jax.make_mesh((2, 2), ("a", "b"), (axis_type,) * 2), jax.P("a", "b")
    step = jax.shard_map(op, mesh=mesh, in_specs=spec, out_specs=spec) if kind == "Manual" else op
    with jax.set_mesh(mesh):
        split = jax.device_put(x, spec)
        with pytest.warns(UserWarning, match="disagrees"):
            tuning = tune(step, split)
        with tuning:
            np.testing.assert_array_equal(jax.jit(step)(split), 2 * x)
    assert [(call.arguments, call.count) for call in tuning.calls] == [("x: f32[4,6]", 1)]
    with tuning:
        np.testing.assert_array_equal(op(x[:4, :6]), 2 * x[:4, :6])


@pytest.mark.slow
@needs_devices
def test_a_pass_with_collectives_is_checked_and_timed():
    mesh = jax.make_mesh((2, 2), ("rows", "classes"), (jax.sharding.AxisType.Auto,) * 2)
    logits = jax.device_put(x, jax.NamedSharding(mesh, jax.P("rows", "classes")))
    step = jax.grad(lambda logits: jgo.cross_entropy(logits, np.arange(4, 12)).sum())
    (call,) = tune(step, logits).calls
    assert "f32[4,6]" in call.arguments and call.cost and not call.notes


@pytest.mark.every_case_in_ci
@pytest.mark.parametrize(
    "args, options, error, message",
    [
        ((None, x), {}, TypeError, "must be a function"),
        ((jgo.relu, x), {"seconds": 0}, ValueError, "positive"),
        ((jgo.relu, x), {"seconds": float("nan")}, ValueError, "positive"),
        ((jgo.relu, jax.ShapeDtypeStruct((3,), "float32")), {}, TypeError, "real arrays"),
        ((jnp.tanh, x), {}, ValueError, "runs no op"),
        ((lambda x: jax.jit(lambda x: tune(jgo.relu, x))(x), x), {}, TypeError, "outside jit"),
    ],
)
def test_bad_arguments(args, options, error, message):
    with pytest.raises(error, match=message):
        tune(*args, **options)


@on_both_backends
@pytest.mark.parametrize("op", samples())
def test_no_built_in_op_is_taken_for_wrong(op, implementation):
    """It also shows that a kernel's backward pass can read what the reference has saved."""
    function, args = samples()[op]
    with jgo.use_implementation(implementation):
        recorded = Step(with_gradients(function), args).record(PLAIN_REFERENCE)
    assert recorded
    for one in recorded:
        with bench_for(one) as bench:
            assert bench.problems([DEFAULT]) == {}


@pytest.mark.parametrize("seed", range(4))
def test_a_sum_that_cancels_agrees_in_any_order_but_not_without_a_term(seed):
    terms = np.random.default_rng(seed).standard_normal((1000, 16), np.float32)
    terms = jnp.asarray(terms - terms.mean(0))
    expected = Expected(lambda terms: [terms.sum(0)], [terms], {}, False)
    exact = jnp.asarray(np.asarray(terms, np.float64).sum(0), jnp.float32)
    assert expected.disagreement(["y"], [exact]) is None
    assert "of y are wrong" in expected.disagreement(["y"], [terms[1:].sum(0)])


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_update_that_changes_nothing_is_wrong(dtype):
    table = jnp.asarray(1 + x / 8, dtype)
    step = 0.0005 if dtype == jnp.float32 else 0.04

    def update(table):
        return [table.at[:2].add(step)]

    expected = Expected(update, [table], {0: 0}, False)
    assert expected.disagreement(["rows"], update(table)) is None
    assert expected.disagreement(["rows"], [table])


def test_near_ties_do_not_excuse_arbitrary_indices():
    scores = jax.random.normal(jax.random.key(0), (8, 4096), jnp.bfloat16)
    expected = Expected(lambda scores: [jax.lax.top_k(scores, 50)[1]], [scores], {}, False)
    assert expected.disagreement(["indices"], [jnp.zeros((8, 50), jnp.int32)])


def test_a_product_in_tf32_agrees_and_one_in_bfloat16_does_not():
    a, b = jax.random.normal(jax.random.key(0), (2, 256, 256))
    expected = Expected(lambda a, b: [a @ b], [a, b], {}, True)

    def with_bits(kept):
        return [jnp.matmul(*[(v.view("int32") & -(1 << 23 - kept)).view(v.dtype) for v in (a, b)])]

    assert expected.disagreement(["y"], with_bits(10)) is None
    assert expected.disagreement(["y"], with_bits(7))
