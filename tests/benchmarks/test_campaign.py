"""The campaign: what a fault costs, what the check sees, what runs next, and the stopwatch."""

import dataclasses
import os
import re
import sys
import time
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import campaign, digests, store, timing
from benchmarks.harness import building, checking, measuring, planning, recipes, stages
from benchmarks.harness.planning import Need, Task
from benchmarks.harness.pool import Pool
from benchmarks.workloads import Floats, Ids, Workload
from tests import planted
from tests.support import needs_compiler

PLANTED_TESTS = """
import os, signal, time
import jax.numpy as jnp
import pytest

pytestmark = pytest.mark.device

def test_planted_crash():
    os.kill(os.getpid(), signal.SIGTERM)

def test_planted_hang():
    time.sleep(1000)

def test_planted_illegal_address():
    jnp.ones = None  # every later use of the device fails, as after a real one

def test_planted_wrong_value():
    assert 1 + 1 == 3

def test_planted_right_value():
    assert jnp.ones(2).sum() == 2
"""


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs the command on planted rows, and gives its status and the lines that it printed."""
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")

    def run(names, *argv):
        monkeypatch.setattr(recipes, "rows", planted.rows(*names))
        status = campaign.main([*map(str, argv), "--workers", "1"])
        return status, capsys.readouterr().out.splitlines()

    return run


@pytest.mark.slow
def test_a_rehearsal_loses_one_row_or_test_to_each_fault(run, monkeypatch, tmp_path):
    (tmp_path / "pytest.ini").write_text("[pytest]\nmarkers = device")
    (tmp_path / "test_faults.py").write_text(PLANTED_TESTS)
    monkeypatch.setattr(stages, "TESTS", [str(tmp_path)])
    monkeypatch.setattr(stages, "PATIENCE", {"build": 60, "time": 10, "test": 5})
    before = {path: path.read_bytes() for path in store.RESULTS.iterdir()}
    rows = ["crash", "right 1", "hang", "zeroed_row", "racy", "right 2"]
    status, printed = run(rows, "planted", "--rehearse")
    first = printed.index("Failures") + 1
    failures = dict(line.strip().split(": ", 1) for line in printed[first : first + 8])
    assert failures.pop("zeroed_row").startswith("a row of result 0 is off by")
    assert "NoneType" in failures.pop("test_faults.py::test_planted_illegal_address")
    assert failures == {
        "crash": "crashed: Terminated",
        "hang": "hung: no answer in 10 s",
        "racy": "the bits of result 0 differ between runs",
        "test_faults.py::test_planted_crash": "crashed: Terminated",
        "test_faults.py::test_planted_hang": "hung: no answer in 5 s",
        "test_faults.py::test_planted_wrong_value": "assert (1 + 1) == 3",
    }
    assert {"Rows: 4 failed, 2 passed", "Tests: 4 failed, 1 passed"} <= set(printed)
    assert status == campaign.FAILED
    assert before == {path: path.read_bytes() for path in store.RESULTS.iterdir()}


def good(name, **more):
    times = {contender: {"seconds": 1.0, "temporary_bytes": 0} for contender in ("ours", "jnp")}
    return dict(name=name, commit="old", times=times, failures={}, error=0, row_error=0) | more


@pytest.mark.slow
def test_commands_resume_each_other_from_what_they_wrote(run, tmp_path):
    start, first, second, third = (tmp_path / name for name in "abcd")
    weak = good("right weak")
    del weak["row_error"]
    start.mkdir()
    store.rewrite(start / "cpu.jsonl", [good("zeroed_row"), weak, good("another")])
    names = ["zeroed_row", "right weak", "right new"]

    def command(earlier, output, *more):
        return run(names, *more, "--only", "rows", "--resume-from", earlier, "--output", output)

    status, printed = command(start, first, "--seconds", 0.01)
    assert status == campaign.UNFINISHED and "Rows: 3 left to run" in printed
    status, printed = command(start, second)
    order = [line.split(":")[0] for line in printed if " µs" in line]
    assert status == campaign.FAILED and order == names[::-1]
    rows = store.read(second / "cpu.jsonl")
    assert len(rows) == len((second / "cpu.jsonl").read_text().splitlines()) == 4
    assert "off by" in rows["zeroed_row"].pop("last_attempt")["failure"]
    assert (rows["zeroed_row"], rows["another"]) == (good("zeroed_row"), good("another"))
    assert (
        rows["right weak"]["row_error"] == 0 and rows["right new"]["times"]["ours"]["seconds"] < 1
    )
    status, printed = command(second, third)
    assert status == campaign.FAILED and "Rows: 1 failed, 2 passed" in printed
    assert not first.exists() and not third.exists()


@pytest.mark.slow
@needs_compiler
def test_the_static_mode_stores_rows_and_random_cases(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    options = ["--static", "--workers", "1", "--output", tmp_path, "--resume-from", tmp_path]
    assert campaign.main([r"^primitives(: |\.)abs", *map(str, options)]) == 0
    [row] = store.read(tmp_path / "h100-static.jsonl").values()
    [case] = store.read(tmp_path / "h100-static-shapes.jsonl").values()
    assert row["programs"]["ours"]["kernels"] == {"triton": 2} and case["launches"] == 2


@pytest.mark.parametrize(
    "argv", [["("], ["--seconds", "0"], ["--only", "peers"], ["--static", "--only", "tests"]]
)
def test_bad_options_are_refused(argv):
    with pytest.raises(SystemExit, match="2"):
        campaign.main(argv)


def python_pool(handler, workers):
    code = f"import os, time\nfrom benchmarks.harness.pool import serve\nserve({handler}, int)"
    return Pool([sys.executable, "-c", code], os.environ, workers, patience=60)


def test_a_pool_stops_in_time_and_leaves_no_worker():
    pool = python_pool("lambda seconds: time.sleep(seconds) or {'pid': os.getpid()}", workers=1)
    [(_, result)] = pool.run([[{"seconds": 0}], [{"seconds": 1000}]], time.monotonic() + 3)
    with pytest.raises(ProcessLookupError):
        os.kill(result["pid"], 0)


def test_a_task_that_runs_out_of_memory_beside_others_is_tried_alone(tmp_path):
    first_time = "not os.path.exists(path) and not os.mkdir(path)"
    pool = python_pool(f"lambda path: {{'failure': 'out of memory'}} if {first_time} else {{}}", 2)
    tasks = [Task("tests", name, {"path": str(tmp_path / name)}) for name in "ab"]
    assert [result for _, result in stages._run(pool, [tasks], float("inf"))] == [{}, {}]


def todays(row):
    return row | {"source": planning.source("rows")}


@pytest.mark.parametrize(
    "stored, expected",
    [
        ({}, Need.NEVER_RAN),
        (good("", failure="wrong"), Need.NEVER_RAN),
        (good("", device_code="earlier"), Need.STALE),
        (good("", device_code="now", times={"ours": {}}), Need.STALE),
        (good("", device_code="now", last_attempt={"failure": ""}), Need.STALE),
        ({k: v for k, v in good("", device_code="now").items() if k != "row_error"}, Need.STALE),
        (good("", device_code="now"), Need.OLD),
        (todays(good("", device_code="for another GPU")), Need.NONE),
        (good("", last_attempt=todays({"failure": "hung"})), Need.NONE),
    ],
)
def test_what_a_stored_row_needs(stored, expected):
    assert planning.need(Task("rows", "", {}, baselines=["jnp"]), stored, "now") == expected


def test_a_baseline_that_cannot_run_keeps_its_time():
    new = good("", commit="new", times={"ours": {"seconds": 2.0}}, failures={"jnp": "absent"})
    times = store.merged(good(""), new)["times"]
    assert (times["ours"]["seconds"], times["jnp"]["seconds"], times["jnp"]["commit"]) == (
        2,
        1,
        "old",
    )


def test_device_code_that_failed_has_not_run(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    rows = {
        "passed": {},
        "other code failed": {"last_attempt": {"failure": "", "device_code": "b"}},
        "failed": {"failure": ""},
        "failed since": {"last_attempt": {"failure": "", "device_code": "a"}},
        "crashed since": {"last_attempt": {"failure": ""}},
    }
    today = {name: {"name": name, "device_code": "a"} for name in rows}
    store.rewrite(tmp_path / "h100.jsonl", [today[name] | row for name, row in rows.items()])
    assert digests.changed(today) == ["failed", "failed since", "crashed since"]


def test_each_card_has_files_of_its_own():
    kinds = ["H100 80GB HBM3", "H100 PCIe", "H200", "GeForce RTX 4090"]
    stems = [store.file_for(f"NVIDIA {kind}") for kind in kinds]
    assert stems == ["h100", "h100-pcie", "h200", "geforce-rtx-4090"]


def test_the_sanitizer_gets_the_tests_whose_device_code_changed(tmp_path):
    stored = [{"name": name, "device_code": "a"} for name in ("same", "changed")]
    store.rewrite(tmp_path / "h100-tests.jsonl", stored)
    listed = {"tests": [{"name": name, "group": ""} for name in ("same", "changed", "no digest")]}
    results = {"same": {"device_code": "a"}, "changed": {"device_code": "b"}, "no digest": {}}
    ran = []

    def tests(_self, tasks, wrapper=()):
        ran.extend((task.name, *wrapper[:1]) for task in tasks)
        return [(task, results[task.name]) for task in tasks]

    for parts in (["tests"], ["sanitizer"], ["tests", "sanitizer"]):
        options = campaign._arguments(["--output", str(tmp_path), "--only", *parts])
        with (
            mock.patch.multiple(stages.Stages, tests=tests, list_tests=lambda _: listed),
            mock.patch.object(stages, "SANITIZER", ["env"]),
        ):
            device = {"kind": "NVIDIA H100 80GB HBM3", "memory": 8e10}
            campaign.Campaign(options, device, float("inf")).run()
    assert ran == [("no digest",), ("same",), ("changed",), ("changed", "env")]


def test_a_gpu_gets_the_tests_that_run_kernels_and_no_others(monkeypatch):
    files = [f"tests/ops/test_every_op_{name}.py" for name in ("values", "transforms", "like_jax")]
    monkeypatch.setattr(stages, "TESTS", [*files, "tests/compile/test_every_op_compiles.py"])
    listed = stages.Stages(1, float("inf"), 0, False).list_tests()["tests"]
    names = {test["name"].split("::")[-1].split("[")[0] for test in listed}
    assert {"test: tanh, float32", "test_transform", "test_in_place_kernels_under_scan"} <= names
    assert not names & {
        "test_both_passes_launch_kernels",
        "test_inside_shard_map",
        "test_strict_promotion_is_quiet",
        "test_the_h100_program",
        "test_kernels_assemble_in_other_dtypes_for_other_gpus",
    }


@pytest.fixture
def measure(tmp_path, monkeypatch):
    """Builds, checks and times a workload in this process. It may be a function of `shrink`."""

    def measure(workload, memory=10**9):
        make = workload if callable(workload) else lambda shrink: workload
        monkeypatch.setattr(recipes, "build", lambda _, shrink=1: make(shrink))
        monkeypatch.setattr(measuring, "_copy_bandwidth", lambda: 1)
        job = dict(path=str(tmp_path / "built"), memory=memory, for_cpu=True)
        row = building.build([], **job)
        return row if "skipped" in row else measuring.measure(**job, profiles=False)

    return measure


def verdict(got, want, before=None):
    with jax.enable_x64():
        errors = jax.jit(checking._errors)(got, np.asarray(want, np.float64), before)
    return checking.TOLERANCES[got.dtype.name].verdict(np.asarray(errors)[None])


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.parametrize(
    "shape, place",
    [((8192, 64), 77), ((8192, 3), 77), ((8192,), 77), ((2, 2**19), (1, slice(4096, 4224)))],
    ids=["a row", "a short row", "a loss", "a tile of a long row"],
)
def test_the_check_sees_one_zeroed_row_and_accepts_rounding(shape, place, dtype):
    want = np.random.default_rng(0).uniform(1, 2, shape)
    got = np.nextafter(want.astype(dtype), dtype(0))  # every element is off by its last bit
    assert "failure" not in verdict(got, want)
    for wrong in (0, np.nan):
        got[place] = wrong
        found = verdict(got, want)
        assert found["failure"].startswith("a row of result 0")
        assert wrong != 0 or found["error"] < 0.03


def test_the_check_sees_a_small_error_everywhere():
    want = np.random.default_rng(0).standard_normal((64, 64))
    assert "failure" in verdict((1.02 * want).astype(jnp.bfloat16), want)


def test_the_check_sees_one_row_that_a_bfloat16_update_left_out():
    rng = np.random.default_rng(0)
    before = rng.standard_normal((8192, 64)).astype(jnp.bfloat16).astype(np.float64)
    want = before + 0.05 * rng.standard_normal(before.shape)
    got = want.astype(jnp.bfloat16)
    assert "failure" not in verdict(got, want, before)
    got[77] = before[77]
    assert "failure" in verdict(got, want, before) and "failure" not in verdict(got, want)


def test_the_check_sees_a_wrong_step_behind_large_values_and_takes_the_smaller_workload(measure):
    def stepping(size):
        inputs = (Floats((8,), np.float32),)
        return Workload("", "", lambda x: x + size, {"": lambda x: x + 1e-3}, inputs, updates=1)

    right, wrong = stepping(1e-3), stepping(2e-3)
    rows = list(map(measure, [right, wrong, dataclasses.replace(right, checked_as=wrong)]))
    assert [round(row["error"], 2) for row in rows] == [0, 1, 1]
    assert ["failure" in row for row in rows] == [False, True, True]


def test_a_check_that_does_not_fit_is_made_smaller_or_else_fails(measure):
    def wasteful(shrink):
        """The reference stores a square of the input's size."""

        def reference(x):
            return jnp.sort(jnp.outer(x, x), 1)[:, 0] * 0 + x

        inputs = (Floats((2048 // shrink,), np.float32, has_gradient=False),)
        return Workload(f"1/{shrink}", "", jnp.copy, {"": reference}, inputs)

    row = measure(wasteful, memory=10**7)
    assert row["checked_as"] == "1/8" and "failure" not in row
    assert row["failures"][""].startswith("RESOURCE_EXHAUSTED")
    row = measure(wasteful(1), memory=10**7)
    assert row["failure"].startswith("not checked") and "ours" in row["times"]
    assert "does not fit" in measure(wasteful(1), memory=10**4)["skipped"]


@pytest.mark.slow
def test_a_smaller_check_is_of_the_same_workload():
    rows = recipes.rows("FULL")
    for recipe, workload in [*rows[::13], rows[-1]]:
        name = recipes.build(recipe, shrink=8).name
        assert re.sub(r"\d+", "", name) == re.sub(r"\d+", "", workload.name)
    assert name != workload.name


def test_a_check_that_runs_out_of_memory_is_no_pass(measure, monkeypatch):
    error = jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED")
    monkeypatch.setattr(measuring, "_compare_with_float64", mock.Mock(side_effect=error))
    assert not store.has_passed(measure(planted.workload("right")))


def test_ids_are_made_once_and_each_call_gets_other_inputs_than_the_last(measure, monkeypatch):
    make, given, load = mock.Mock(return_value=np.int32([3, 1])), [], building.Program.load

    def noting(program):
        loaded = load(program)
        return lambda *arrays: given.append(arrays[0]) or loaded(*arrays)

    def time_(*args, real=measuring._time):
        make.side_effect = AssertionError
        monkeypatch.setattr(building.Program, "load", noting)
        return real(*args)

    monkeypatch.setattr(measuring, "_time", time_)
    inputs = Floats((8,), np.float32, has_gradient=False), Ids((2,), make)
    row = measure(Workload("", "", jnp.take, {"": lambda x, ids: x[ids]}, inputs))
    assert row["times"].keys() == {"ours", ""} and make.call_count == 1
    assert len(given) > 8 and all(a is not b for a, b in zip(given, given[1:]))  # noqa: RUF007


def test_a_row_outlives_a_contender_that_fails_and_times_a_program_once(measure):
    def absent(x):
        raise ImportError("no such library")

    baselines = {"jnp": jnp.sin, "absent": absent, "lax": jax.lax.sin, "cosine": jnp.cos}
    row = measure(Workload("sine", "", jnp.sin, baselines, (Floats((8,), np.float32),)))
    assert row["failures"] == {"absent": "ImportError: no such library"}
    twins = {name: times.get("same_as") for name, times in row["times"].items()}
    assert twins == {"ours": None, "jnp": None, "lax": "jnp", "cosine": None}


@pytest.mark.parametrize("may_be_slow, calls", [(True, [1]), (False, [1, 1])])
def test_a_hopeless_contender_is_timed_once(may_be_slow, calls):
    made = []

    def run(count):
        made.append(count)
        time.sleep(0.05)

    assert timing.measure(run, rival=1e-3, may_be_slow=may_be_slow)["seconds"] >= 0.05
    assert made == calls


def test_on_a_cpu_contenders_take_turns_and_one_far_behind_drops_out():
    made = []

    def run(name, seconds, _calls):
        made.append(name)
        time.sleep(seconds)

    seconds = {"o": 0.02, "a": 0.003, "b": 0.2}
    found = timing.in_turns({n: partial(run, n, s) for n, s in seconds.items()}, rounds=20)
    assert "".join(made).startswith("oaboaboaboaoa")
    assert all(seconds[name] <= times["seconds"] == times["least"] for name, times in found.items())
