"""What the pages, the README and the picture say about stored results."""

import shutil

import pytest

from benchmarks import digests, store
from benchmarks.report import hardware, headlines, listing, picture, ratios, stored, summary
from benchmarks.report.targets import TARGETS


@pytest.fixture
def store_row(tmp_path, monkeypatch):
    """Makes one row the only result of a device. Ours takes 1 s, and a baseline 7 s by default."""
    shutil.copytree(store.RESULTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    monkeypatch.setattr(digests, "TODAY", tmp_path / "today.jsonl")
    for gpu in store.GPUS:
        (tmp_path / f"{gpu}.jsonl").write_text("")

    def write(device, prefix, seconds=None, without=(), **fields):
        workloads = stored.todays_workloads(device == "cpu")
        workload = next(w for w in workloads if w.name.startswith(prefix))
        seconds = dict.fromkeys(workload.plain, 7.0) | {"ours": 1.0} | (seconds or {})
        times = {
            name: {"seconds": taken, "spread": 0, "temporary_bytes": 1e9 * (20 - i)}
            for i, (name, taken) in enumerate(seconds.items())
            if name not in without
        }
        times["ours"]["temporary_bytes"] = 1e9
        row = dict(name=workload.name, group=workload.group, versions={}, commit="", times=times)
        row |= dict(device=device if device == "cpu" else device.upper(), array_bytes=1e9)
        row |= dict(copy_bytes_per_second=100, least_bytes=93)
        (tmp_path / f"{device}.jsonl").unlink()
        store.write(tmp_path / f"{device}.jsonl", row | fields)
        return workload.name

    return write


def line(text, start):
    """The other cells of the first line of a table that begins with a given cell."""
    found = next(line for line in text.splitlines() if line.startswith(f"| {start} |"))
    return [cell.strip() for cell in found.split("|")[2:-1]]


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_row_that_lacks_a_baseline_keeps_only_its_ratio_over_the_library(store_row, is_complete):
    without = [] if is_complete else ["custom_vjp"]
    gpu, cpu = (store_row(d, "max_pool", {"custom_vjp": 4}, without) for d in ("h100", "cpu"))
    page, results = listing.page(), summary.page()
    best = "4.00x" if is_complete else "not measured"
    expected = ["7.00x `flax`", best + " `custom_vjp`" * is_complete, "93%"]
    assert line(page, gpu)[1:4] == line(page, cpu)[1:4] == expected
    some = " (1 of 5 rows)"
    assert line(results, "`max_pool`") == ["7.00x" + some, best + some * is_complete, "93%"]
    missed, met, unknown = results.split("## Targets")[1:]
    target = "`max_pool`: 3x the best"
    assert target not in missed and (f"- {target}" in unknown) != is_complete
    assert not is_complete or line(met, target) == [best, "1; 3 not measured"]
    assert line(headlines.gains(), headlines.POOL.label) == ["**7.00x** (Flax)", best]
    [axes] = picture.figure().axes
    assert [series[0].get_width() for series in axes.containers] == [7, 4 * is_complete]


def test_a_wrong_result_has_no_ratio(store_row):
    name = store_row("h100", "max_pool", failure="off by 1")
    assert line(listing.page(), f"{name} (**off by 1**)")[0] == "not measured"
    assert "7.00x" not in summary.page() + headlines.gains() + picture.description()


@pytest.mark.parametrize(
    "prefix, seconds, shown",
    [
        ("gelu", {"jax": 2.22, "jax, checkpoint": 1.03}, "2.22x (*saved values*) `jax`"),
        ("max_pool", {"flax": 469}, "469x (*slow path*) `flax`"),
        ("GAT", {"jax.ops": 15.5}, "*layout fault* `jax.ops`"),
    ],
)
def test_an_artefact_is_named_where_it_is_listed_and_is_in_no_headline(
    store_row, prefix, seconds, shown
):
    name = store_row("h100", prefix, seconds)
    assert line(listing.page(), name)[1] == shown
    assert line(summary.page(), "GPU")[3] == "only artefacts"
    assert not any(library.length for library, _ in picture.bars().values())
    assert "469" not in headlines.gains()


@pytest.mark.parametrize(
    "name, why, is_excused",
    [
        ("tokamax", "ModuleNotFoundError: tokamax", True),
        ("masked", "JaxRuntimeError: RESOURCE_EXHAUSTED: out of memory", True),
        ("masked", "TypeError: a fault in the baseline", False),
    ],
)
def test_which_failures_leave_a_row_its_ratio(store_row, name, why, is_excused):
    store_row("h100", "linear_cross_entropy", without=[name], failures={name: why})
    assert ratios.each(ratios.over_best, stored.timed(stored.rows("h100"))) == [7] * is_excused


def test_a_head_s_memory_stands_beside_the_library_s_and_the_leanest(store_row):
    head = store_row("h100", "linear_cross_entropy")
    assert line(listing.page().partition("### Temporary memory")[2], head) == [
        "1000.0 ms, 1.0 GB",
        "7000.0 ms, 19.0 GB `optax`",
        "7000.0 ms, 10.0 GB `tokamax chunked`",
    ]
    assert "1.0 GB of temporary memory where optax needs 19.0 GB" in headlines.gains()


def test_a_row_from_another_gpu_is_marked_and_gives_way_to_one_from_an_h100(store_row):
    label = headlines.POOL.label
    store_row("h200", "max_pool")
    assert line(headlines.gains(), f"{label} ‡")[1] == "7.00x"
    store_row("h100", "max_pool", {"custom_vjp": 2})
    assert "‡" not in headlines.gains() and line(headlines.gains(), label)[1] == "2.00x"


@pytest.mark.parametrize("is_stale", [True, False])
def test_a_row_of_older_device_code_is_marked_everywhere(store_row, is_stale):
    name = store_row("h100", "max_pool", device_code="then")
    store.write(digests.TODAY, {"name": name, "device_code": "now" if is_stale else "then"})
    store.write(digests.TODAY, {"name": "test: new", "ops": ["new"], "device_code": "now"})
    for text in (headlines.gains(), summary.page(), listing.page(), *list(picture.bars())[:1]):
        assert ("†" in text) == is_stale
    counts = f"0 of 1 tests against float64 and {int(not is_stale)} of 1 benchmark rows"
    assert counts in hardware.sentence()
    assert hardware.details().endswith("No test of these has run with today's kernels: `new`.")


def test_random_cases_have_both_ratios_and_meet_the_cpu_s_targets_or_miss_them(store_row):
    file = store.RESULTS / "cpu-shapes.jsonl"
    file.unlink()
    for name, ours in [("0.0 fast", 0.5), ("0.1 even", 1), ("0.2 slow", 4)]:
        seconds = {"ours": ours, "custom_vjp": 1, "flax": 3}
        times = {n: dict(seconds=s, temporary_bytes=0) for n, s in seconds.items()}
        row = dict(name=name, group="", device="cpu", times=times, error=0, least_bytes=None)
        store.write(file, row | dict(array_bytes=1))
    assert line(listing.page(), "0.2 slow")[1:3] == ["0.75x `flax`", "0.25x `custom_vjp`"]
    page = summary.page()
    ranges = ["0.75x to 6.00x, median 3.00x", "0.25x to 2.00x, median 1.00x"]
    assert line(page, "CPU, random cases") == ["3", "3", "0", *ranges]
    missed, met, _ = page.split("## Targets")[1:]
    assert line(missed, "CPU, random cases: at most twice the time of the best")[1] == "1 of 3"
    assert line(met, "CPU, random cases: a median of 0.9x the best")[0] == "1.00x"


def test_every_target_and_family_selects_a_workload():
    rows = stored.gpu_rows()
    for pattern in [*[target.pattern for target in TARGETS], *summary.FAMILIES.values()]:
        assert stored.matching(rows, pattern), pattern
