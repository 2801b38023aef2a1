"""Top-k, nearest neighbours, farthest points, sampling, and a PointNet++ training step.

Where rounding could choose another of two nearly equal candidates, a row returns only what does not
depend on that choice, or its inputs lie on a grid where distances are exact.
"""

import dataclasses
import itertools
from functools import partial

import jax
import numpy as np
from jax import lax

import jaxgpuops as jgo
from benchmarks.workloads import searches
from benchmarks.workloads.baselines import widen
from benchmarks.workloads.inputs import Floats, Ids, Shape, matrix, segment_ids, table_ids
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import WHOLE_STEPS, Function, Variants, Workload, of_op

GROUP = "selection"
_MOST_TURNS = 32  # beyond which taking the maximum k times takes long to compile, and loses


def _values_only(select: Function, *arrays: jax.Array) -> jax.Array:
    return select(*arrays)[0]


def top_k(shape: Shape, k: int, dtype: str) -> Workload:
    selects = {"jax": lax.top_k, "blocks' maxima": searches.top_k_by_maxima}
    if dtype == "f32":  # in which the benchmark's values hardly tie
        selects["unstable"] = partial(lax.top_k, is_stable=False)
    if k <= _MOST_TURNS and shape[-1] <= 4096:
        selects["k maxima"] = searches.top_k_by_turns
    workload = of_op(GROUP, f"top_k {k} of", jgo.top_k, selects, dtype, shape, rereads=(0, 0))
    return workload.inside(lambda select, x: select(x, k)[0])


def segment_top_k(rows: int, count: int, k: int, dtype: str, skew: str = "power law") -> Workload:
    return Workload(
        f"segment_top_k {k} of {dtype}[{rows}], {count} segments, {skew}",
        GROUP,
        lambda x, ids: jgo.segment_top_k(x, k, ids, count, indices_are_sorted=True)[0],
        {"jnp": partial(searches.segment_top_k_by_sorting, k, count)},
        (Floats((rows,), dtype), segment_ids(rows, count, skew)),
        rereads=(0, 0),
    )


def _on_a_grid(shape: Shape, seed: int, has_gradient: bool = False) -> Ids:
    """Points in the unit cube whose squared distances float32 holds exactly."""

    def make() -> np.ndarray:
        return (np.random.default_rng(seed).integers(0, 1024, shape) / 1024).astype(np.float32)

    return Ids(shape, make, np.float32, has_gradient)


def _searches(k: int, metric: str, is_narrow: bool) -> Variants:
    ways = {"whole": (searches.of_all_scores, lax.top_k)}
    if is_narrow:
        ways["blocks' minima"] = (searches.of_block_maxima, lax.top_k)
        if k <= _MOST_TURNS:
            ways["blocks' minima, k minima"] = (searches.of_block_maxima, searches.top_k_by_turns)
    else:
        ways["blocks' maxima"] = (searches.of_all_scores, searches.top_k_by_maxima)
    return {name: partial(searches.nearest, *way, k, metric) for name, way in ways.items()}


def neighbours(shape: Shape, k: int) -> Workload:
    """Each cloud has as many queries as points, and both have gradients."""
    clouds = _on_a_grid(shape, 0, True), _on_a_grid(shape, 1, True)
    ours, plain = partial(jgo.nearest, k=k), _searches(k, "l2", is_narrow=True)
    workload = of_op(GROUP, f"nearest {k} in clouds", ours, plain, "f32", *clouds, rereads=None)
    return workload.inside(_values_only)


def retrieval(count: int, shape: Shape, k: int, metric: str, dtype: str) -> Workload:
    """Forward only. Sorting all the scores of many queries takes seconds."""
    is_large = count * shape[0] > 2**30
    smaller = retrieval(256, (shape[0] // 16, shape[1]), k, metric, dtype) if is_large else None
    return Workload(
        f"nearest {k} by {metric}, {count} queries in {dtype}{list(shape)}",
        GROUP,
        partial(jgo.nearest, k=k, metric=metric),
        _searches(k, metric, is_narrow=False),
        tuple(Floats(s, dtype, has_gradient=False) for s in ((count, shape[1]), shape)),
        rereads=None if count > 1 else (0, 0),
        slow=("whole",) * is_large,
        checked_as=smaller,
    ).inside(_values_only)


def farthest_points(shape: Shape, count: int) -> Workload:
    scan = partial(searches.farthest_points, count=count)
    ours = partial(jgo.farthest_points, count=count)
    plain = {"jnp": scan, "unrolled": partial(scan, unroll=16)}
    name = f"farthest_points {count} of f32{list(shape)}"
    return Workload(name, GROUP, ours, plain, (_on_a_grid(shape, 0),))


def _kept_mass(draw: Function, logits: jax.Array, key: jax.Array) -> jax.Array:
    """The token's logit less its log-probability: the same whichever kept class is drawn."""
    token, log_prob = draw(key, logits)
    return searches.along(logits, token[:, None])[:, 0] - log_prob


def sample(shape: Shape, dtype: str, top_p: float, top_k: int | None = None) -> Workload:
    by_sorting = partial(searches.sample_by_sorting, top_k=top_k, top_p=top_p)
    draws = {"jnp": partial(by_sorting, lax.top_k)}
    if top_k:
        draws["blocks' maxima"] = partial(by_sorting, searches.top_k_by_maxima)
    else:
        by_threshold = partial(searches.sample_by_threshold, top_p=top_p)
        draws |= {f"threshold, {2**d} ways": partial(by_threshold, d) for d in (1, 2)}
    key = Ids((2,), lambda: np.array([0, 1], np.uint32), np.uint32)
    return Workload(
        f"sample top_p={top_p}{f' top_k={top_k}' * bool(top_k)} {dtype}{list(shape)}",
        GROUP,
        partial(jgo.sample, top_k=top_k, top_p=top_p),
        draws,
        (Floats(shape, dtype, 3.0, has_gradient=False), key),
    ).inside(_kept_mass)


# The widths of the three layers in each level of the network.
_LEVELS = ((32, 32, 64), (64, 64, 128), (128, 128, 256), (256, 256, 512))
_NEIGHBOURS, _CLASSES = 32, 40


def _pointnet_loss(
    choose: Function, search: Function, points: jax.Array, labels: jax.Array, *weights: jax.Array
) -> jax.Array:
    """Each level keeps a quarter of the points, and pools a small MLP over their neighbours."""
    gather, kernels = jax.vmap(lambda rows, at: rows[at]), iter(weights)
    features = points.astype(weights[0].dtype)
    for _ in _LEVELS:
        centres = gather(points, choose(points, max(points.shape[1] // 4, 1)))
        _, near = search(min(_NEIGHBOURS, points.shape[1]), centres, points)
        offsets = (gather(points, near) - centres[:, :, None]).astype(features.dtype)
        x = offsets @ next(kernels) + gather(features @ next(kernels), near)
        x = jax.nn.relu(jax.nn.relu(x) @ next(kernels)) @ next(kernels)
        points, features = centres, jax.nn.relu(widen(x).max(2)).astype(x.dtype)
    logits = widen(features.mean(1) @ next(kernels))
    return -searches.along(jax.nn.log_softmax(logits), labels[:, None]).mean()


def _pointnet(scale: Scale, clouds: int, dtype: str) -> Workload:
    def plain(unroll: int, way: str) -> Function:
        choose = partial(searches.farthest_points, unroll=unroll)
        return partial(
            _pointnet_loss, choose, lambda k, *both: _searches(k, "l2", True)[way](*both)
        )

    shapes, features = [], 3
    for level in _LEVELS:
        widths = [scale.side(width) for width in level]
        shapes += [(3, widths[0]), (features, widths[0]), *itertools.pairwise(widths)]
        features = widths[-1]
    length = scale.width(4096)
    return Workload(
        f"PointNet++, {clouds} clouds of {length} points",
        WHOLE_STEPS,
        partial(_pointnet_loss, jgo.farthest_points, lambda k, *both: jgo.nearest(*both, k)),
        {"jnp": plain(1, "whole"), "unrolled, blocks' minima": plain(16, "blocks' minima")},
        (
            _on_a_grid((clouds, length, 3), 0),
            table_ids((clouds,), _CLASSES),
            *[matrix(dtype, *shape) for shape in [*shapes, (features, _CLASSES)]],
        ),
    )


def pointnet(scale: Scale) -> Workload:
    """It is checked in full float32, as a rounding moves a maximum's gradient to another point."""
    checked = _pointnet(scale, 2, "f32")
    ours = jax.default_matmul_precision("highest")(checked.ours)
    checked = dataclasses.replace(checked, ours=ours)
    return dataclasses.replace(_pointnet(scale, scale.batch(32), scale.half), checked_as=checked)


def workloads(scale: Scale) -> list[Workload]:
    half, batch, width = scale.half, scale.batch, scale.width
    clouds, items = (batch(32), width(4096), 3), (batch(3_000_000), width(96))
    return [
        top_k(scale.matrix(8192, 256), 8, "f32"),
        top_k(scale.matrix(256, 151_936), 50, half),
        top_k(scale.matrix(256, 151_936), min(1000, width(151_936) // 2), "f32"),
        top_k((1, batch(10**8)), 100, "f32"),
        segment_top_k(batch(2**24), batch(2**16), 8, "f32"),
        neighbours(clouds, 20),
        retrieval(batch(4096), items, 20, "dot", half),
        retrieval(1, items, 20, "dot", half),
        retrieval(batch(1024), (batch(2**18), width(1024)), 20, "l2", half),
        farthest_points(clouds, clouds[1] // 4),
        sample((1, width(151_936)), "f32", 0.9),
        sample(scale.matrix(256, 151_936), half, 0.9),
        pointnet(scale),
    ]
