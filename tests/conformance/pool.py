"""Runs jobs in forked workers, replacing any that aborts or hangs."""

import faulthandler
import multiprocessing
import os
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from multiprocessing.connection import Connection, wait

from .job import Job, Result

# A process keeps the code it compiled, and can map only so many regions.
JOBS_PER_WORKER = 150


class _Worker:
    """Forked from a process that has imported the databases but never used the device."""

    def __init__(self, run: Callable[[Job], Result], environment: dict[str, str]) -> None:
        self.environment = environment
        self.jobs_taken = 0
        self._log = tempfile.TemporaryFile("a+", errors="replace")  # noqa: SIM115
        self.connection, theirs = multiprocessing.Pipe()
        context = multiprocessing.get_context("fork")
        self._process = context.Process(target=self._serve, args=(run, theirs), daemon=True)
        self._process.start()
        theirs.close()

    def _serve(self, run: Callable[[Job], Result], connection: Connection) -> None:
        self.connection.close()
        os.environ.update(self.environment)
        for descriptor in (1, 2):
            os.dup2(self._log.fileno(), descriptor)
        faulthandler.enable(all_threads=False)
        while True:
            connection.send(run(connection.recv()))

    def start(self, job: Job) -> None:
        self.job, self.started = job, time.monotonic()
        self.jobs_taken += 1
        self._log.truncate(0)
        self.connection.send(job)

    def finish(self) -> Result:
        """The job's result, or an abort if the worker died or has not answered."""
        reason = "hung"
        try:
            if self.connection.poll():
                return self.connection.recv()
        except (EOFError, OSError):
            self._process.join()
            reason = f"died with exit code {self._process.exitcode}"
        self._log.seek(0)
        message = f"the worker {reason}: {self._log.read(1500)}"
        return Result(self.job, "abort", 1, [message], seconds=time.monotonic() - self.started)

    def stop(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()
        self._log.close()


def run_all(
    run: Callable[[Job], Result], jobs: Iterable[Job], workers: int, timeout: float
) -> Iterator[Result]:
    queue = deque(sorted(jobs, key=lambda job: sorted(job.environment.items())))
    busy: list[_Worker] = []
    try:
        while queue or busy:
            while queue and len(busy) < workers:
                busy.append(_Worker(run, queue[0].environment))
                busy[-1].start(queue.popleft())
            deadline = min(worker.started for worker in busy) + timeout
            ready = wait([worker.connection for worker in busy], deadline - time.monotonic())
            for worker in list(busy):
                if worker.connection not in ready and time.monotonic() < worker.started + timeout:
                    continue
                result = worker.finish()
                usable = result.status != "abort" and worker.jobs_taken < JOBS_PER_WORKER
                if usable and queue and queue[0].environment == worker.environment:
                    worker.start(queue.popleft())
                else:
                    busy.remove(worker)
                    worker.stop()
                yield result
    finally:
        for worker in busy:
            worker.stop()
