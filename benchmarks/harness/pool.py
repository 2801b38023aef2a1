"""Runs jobs in worker processes, so that a crash, an illegal address or a hang costs one job.

Jobs and results travel as lines of JSON, and this module needs only the standard library. A worker
can therefore be another Python, or run under `compute-sanitizer`.
"""

import collections
import contextlib
import dataclasses
import json
import os
import pkgutil
import queue
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

type Job = dict[str, Any]
type Result = dict[str, Any]  # has a "failure" if the job failed

ROOT = Path(__file__).parent.parent.parent
START_SECONDS = 120
_REPLY = "reply: "  # tells a result from whatever else a worker prints


def describe(error: BaseException) -> str:
    """Returns an error as a result records it."""
    return f"{type(error).__name__}: {error}"[:300]


def serve(handle: Callable[..., Result], probe: Callable[[], Any]) -> None:
    """Answers each job with `handle(**job)`, and then ends the process.

    After an illegal address every CUDA call of the process fails. `probe` makes one such call, so
    that the job which did the damage gets the blame and the next job gets a new process.
    """

    def reply(result: Result, is_last: bool = False) -> None:
        print(f"\n{_REPLY}{json.dumps([result, is_last])}", file=sys.__stdout__, flush=True)

    probe()
    reply({})
    for line in sys.__stdin__:  # pytest replaces sys.stdin
        try:
            result = handle(**json.loads(line))
        except Exception as error:
            traceback.print_exc()
            result = {"failure": describe(error)}
        try:
            probe()
        except Exception as error:
            reply({"failure": describe(error)} | result, is_last=True)
            break
        reply(result)
    os._exit(0)


class _Worker:
    def __init__(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        pipes: Any = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
        self.process = subprocess.Popen(
            command, cwd=ROOT, env=environment, errors="replace", process_group=0, **pipes
        )
        self.is_alive = True

    def kill(self) -> None:
        """Ends the worker and its children, and waits until it has given back its GPU memory."""
        self.is_alive = False
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def ask(self, job: Job | None, seconds: float) -> Result:
        """Returns the job's result. Without a job, it waits until the worker is ready."""
        start, watchdog = time.monotonic(), threading.Timer(seconds, self.kill)
        watchdog.start()
        try:
            if job is not None:
                with contextlib.suppress(BrokenPipeError):
                    print(json.dumps(job), file=self.process.stdin, flush=True)
            for line in self.process.stdout:
                if line.startswith(_REPLY) and line.endswith("\n"):
                    result, is_last = json.loads(line.removeprefix(_REPLY))
                    if is_last:
                        self.kill()
                    return result
                if line.strip():
                    sys.stderr.write(line)
            code, self.is_alive = self.process.wait(), False
        finally:
            watchdog.cancel()
        if time.monotonic() - start >= seconds:
            return {"failure": f"hung: no answer in {seconds:.0f} s"}
        return {"failure": f"crashed: {signal.strsignal(-code) if code < 0 else f'status {code}'}"}


@dataclasses.dataclass(frozen=True)
class Pool:
    command: Sequence[str]  # starts a process that calls `serve`
    environment: Mapping[str, str]
    workers: int
    patience: float  # the seconds after which a job counts as hung

    def run(
        self, batches: Iterable[Sequence[Job]], end: float, last_start: float | None = None
    ) -> Iterator[tuple[Job, Result]]:
        """Yields each job with its result as it comes. No worker outlives the iteration.

        Args:
          batches: The jobs in order. Those of one batch go to one worker.
          end: The `time.monotonic()` at which running jobs are dropped, without a result.
          last_start: That after which no further batch starts.
        """
        waiting, finished = collections.deque(batches), queue.SimpleQueue[Any]()
        workers: dict[int, _Worker] = {}  # each thread's
        is_over = threading.Event()

        def jobs() -> Iterator[Job]:
            with contextlib.suppress(IndexError):
                while time.monotonic() < (last_start or end):
                    yield from waiting.popleft()

        def feed() -> None:
            worker = None
            try:
                for job in jobs():
                    if is_over.is_set():
                        return
                    if not (worker and worker.is_alive):
                        worker = _Worker(self.command, self.environment)
                        workers[threading.get_ident()] = worker
                        if failed := worker.ask(None, START_SECONDS):
                            if not is_over.is_set():
                                print(f"A worker could not start: {failed['failure']}", flush=True)
                            waiting.appendleft([job])
                            return
                    finished.put((job, worker.ask(job, self.patience)))
            finally:
                if worker:
                    worker.kill()
                finished.put(None)

        threads = [threading.Thread(target=feed) for _ in range(min(self.workers, len(waiting)))]
        try:
            for thread in threads:
                thread.start()
            for _ in threads:
                while found := finished.get(timeout=min(max(end - time.monotonic(), 0), 1e6)):
                    yield found
        except queue.Empty:
            pass
        finally:
            is_over.set()
            while any(thread.is_alive() for thread in threads):
                for worker in list(workers.values()):
                    worker.kill()
                time.sleep(0.02)


if __name__ == "__main__":
    serve(*map(pkgutil.resolve_name, sys.argv[1:]))
