"""A worker that collects the tests marked `device`, and runs one for each job.

Its arguments are passed to pytest.
"""

import sys
from typing import Any

import pytest

from benchmarks.harness import pool


def _describe(item: pytest.Item) -> dict[str, Any]:
    """Returns a test's name among the results, and the group that it should run with."""
    from benchmarks import digests

    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    case, name = getattr(parameters.get("case"), "name", None), item.nodeid
    if item.originalname == "test_value_and_gradients":
        name = digests.name_of_test(case, parameters["dtype"])
    # The tests of one case share kernels, which a worker compiles once.
    marker = item.get_closest_marker("xdist_group")
    return {"name": name, "group": marker.args[0] if marker else case or name}


class _Plugin:
    def __init__(self) -> None:
        self.uncollected: dict[str, str] = {}
        self.result: pool.Result = {}

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.uncollected[report.nodeid] = report.longreprtext.splitlines()[-1].lstrip("E ")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.result |= dict(report.user_properties).get("ran_on_gpu", {})
        if report.skipped:
            self.result["skipped"] = report.longrepr[-1]
        elif report.failed:
            print(report.nodeid, report.longreprtext, sep="\n", file=sys.__stderr__)
            crash = getattr(report.longrepr, "reprcrash", None)
            text = crash.message if crash else report.longreprtext
            self.result.setdefault("failure", " ".join(text.split())[:300])

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self) -> tuple[str, str, str]:
        return "", "", ""  # prints no dot

    def pytest_runtestloop(self, session: pytest.Session) -> None:
        from benchmarks.harness import device  # imports JAX, which conftest.py sets up first

        tests = list(map(_describe, session.items))
        items = {test["name"]: item for test, item in zip(tests, session.items)}

        def run(name: str | None = None) -> pool.Result:
            if name is None:
                return {"tests": tests, "uncollected": self.uncollected}
            self.result = {}
            session.config.hook.pytest_runtest_protocol(item=items[name], nextitem=None)
            return self.result

        pool.serve(run, device.probe)


if __name__ == "__main__":
    options = ["-m", "device", "-qq", "--capture=sys", "--tb=short", "-p", "no:cacheprovider"]
    sys.exit(pytest.main([*options, *sys.argv[1:]], [_Plugin()]))
