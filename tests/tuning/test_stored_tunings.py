"""A tuning's file: it opens whole, applies only where it fits, and damage is named."""

import dataclasses
import json
import re

import jax
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.core.test_processes import python
from tests.support import ROOT, needs_devices, needs_triton
from tests.tuning import toy_ops
from tests.tuning.toy_ops import doubling, marked, slow, x

FIXTURE = ROOT / "tests/fixtures/tuning_v1.json"  # written by 0.2.0; never write it again
TEXT = FIXTURE.read_text()


def stored_ops(**backends):
    """The two ops of the fixture."""
    return doubling("stored", slow, **backends), doubling("tiled", slow, cpu=toy_ops.by_tile)


@needs_devices
def test_format_1_opens_whole_and_applies(tmp_path):
    tuning = jgo.Tuning.load(FIXTURE)
    assert dataclasses.asdict(tuning).items() <= json.loads(TEXT).items()
    for op in stored_ops(cpu=slow, fast=marked):
        with tuning:
            np.testing.assert_array_equal(op(x), marked(x))
    tuning.save(tmp_path / "again.json")
    assert jgo.Tuning.load(tmp_path / "again.json") == tuning
    assert [path.name for path in tmp_path.iterdir()] == ["again.json"]


@needs_devices
@pytest.mark.parametrize(
    "device, backends, reason",
    [
        ("NVIDIA L4", dict(cpu=slow, fast=marked), "made on 'NVIDIA L4'"),
        ("cpu", dict(cpu=lambda x: x + x, fast=marked), "other kernels"),
        ("cpu", dict(cpu=slow), "needs the backend 'fast'"),
    ],
    ids=["device", "code", "backend"],
)
def test_an_entry_that_does_not_fit_is_ignored_with_a_warning(device, backends, reason):
    op, _ = stored_ops(**backends)
    tuning = dataclasses.replace(jgo.Tuning.load(FIXTURE), device=device)
    with tuning, pytest.warns(UserWarning, match=reason):
        np.testing.assert_array_equal(op(x), 2 * x)


@pytest.mark.every_case_in_ci
@pytest.mark.parametrize(
    "content, cause",
    [
        (b"", "damaged"),
        (TEXT[:200].encode(), "damaged"),
        (bytes(range(128, 256)), "damaged"),
        (TEXT.replace('"toy.tile": 8', '"toy.tile": 9').encode(), "checksum"),
        (TEXT.replace('"version": 1', '"version": 2').encode(), "later jaxgpuops"),
        (b"[1, 2]", "not a tuning"),
    ],
    ids=["empty", "cut", "binary", "one digit", "newer", "other JSON"],
)
def test_a_damaged_file_gets_an_error_that_names_it(tmp_path, content, cause):
    path = tmp_path / "mine.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=f"{re.escape(str(path))}.*{cause}"):
        jgo.Tuning.load(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_may_be_laid_out_anew(tmp_path, encoding):
    text = json.dumps(json.loads(TEXT), indent=4, sort_keys=True)
    text = text.replace('"toy.tile": 8', '"toy.tile": 8.0')
    (tmp_path / "mine.json").write_text(text, encoding, newline="\r\n")
    tuning = jgo.Tuning.load(tmp_path / "mine.json")
    assert tuning == jgo.Tuning.load(FIXTURE) and "toy.tile=8\n" in str(tuning)


@needs_devices
def test_blocks_nest_and_equal_tunings_share_a_trace():
    (op, _), traces = stored_ops(cpu=slow, fast=marked), []
    step = jax.jit(lambda x: traces.append(1) or op(x))
    for _ in range(2):
        with jgo.Tuning.load(FIXTURE):
            with jgo.Tuning("cpu", []):
                np.testing.assert_array_equal(step(x), 2 * x)
            np.testing.assert_array_equal(step(x), marked(x))
    assert len(traces) == 2


DIGESTS = """
import jax, jaxgpuops as jgo
from jaxgpuops._checks.comparing import with_gradients
from jaxgpuops._checks.samples import samples
from jaxgpuops._core import settings
from jaxgpuops._tuning.passes import Pass

def tuner(call, target, device, types, split):
    def run(share, *shards):
        found = Pass.of(call, target, share, shards)
        print(call, found.arguments, found.name, found.digest)
        return [jax.numpy.zeros_like(type_) for type_ in call.output_types(shards)]
    return split(run)

for implementation in ("interpret", None):
    with settings.tuner(tuner), jgo.use_implementation(implementation):
        for function, args in samples().values():
            jax.jit(with_gradients(function)).lower(*args)
"""


@pytest.mark.slow
@needs_triton
@needs_devices
def test_every_process_finds_the_same_entries():
    first, second = (python("-c", DIGESTS, PYTHONHASHSEED=seed) for seed in "12")
    assert first.returncode == 0, first.stderr
    assert first.stdout == second.stdout != ""
