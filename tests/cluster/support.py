"""Real workers under the real driver, with their calls run in this process and in a seeded order."""

import pickle
import random
from collections import deque
from contextlib import nullcontext
from dataclasses import dataclass, field
from unittest.mock import patch

from batchgen.cluster.allocation import Allocation
from batchgen.cluster.messages import WorkerLost
from batchgen.cluster.worker import Worker
from batchgen.errors import JobError
from batchgen.job.file import load_job
from batchgen.pipeline.progress import Options
from batchgen.pipeline.runner import run_job
from tests.support.scripted import Replier

WORDS = ["the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog", "heron", "waits", "tide", "moss"]


def documents(count, questions, words=60, seed=0):
    """Shuffled rows that put several questions to each of some passages."""
    rng = random.Random(seed)
    passages = [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]
    rows = [f"{passage} Question {n}: {rng.choice(WORDS)}?" for passage in passages for n in range(questions)]
    rng.shuffle(rows)
    return rows


@dataclass(eq=False)
class Process:
    number: int
    worker: Worker = None
    calls: deque = field(default_factory=deque)
    dead: bool = False
    frozen: bool = False


class InProcess:
    """`before(process, method, arguments)` runs ahead of each call, and may kill, freeze or raise."""

    def __init__(self, before=lambda process, method, arguments: None, seed=0, speeds=()):
        self.before = before
        self._speeds = dict(enumerate(speeds))
        self.processes = []
        self._random = random.Random(seed)
        self._results = {}
        self._objects = []

    def spawn(self):
        process = Process(len(self.processes))
        process.worker = Worker(lambda value: self._put(process, value), self._get)
        self.processes.append(process)
        return process

    def call(self, process, method, *arguments):
        process.calls.append((call := object(), method, arguments))
        return call

    def finished(self, calls, timeout):
        if able := [process for process in self.processes if process.calls and not process.frozen]:
            [process] = self._random.choices(able, [self._speeds.get(each.number, 1) for each in able])
            call, method, arguments = process.calls.popleft()
            try:
                self.before(process, method, arguments)
                if process.dead:
                    raise WorkerLost("its process died")
                result = getattr(process.worker, method)(*arguments)
                self._results[call] = pickle.loads(pickle.dumps(result))
            except (JobError, WorkerLost) as error:
                self._results[call] = error
            except ZeroDivisionError as error:  # how these tests' models crash
                self._results[call] = WorkerLost(str(error))
        return [call for call in calls if call in self._results]

    def result(self, call):
        if isinstance(result := self._results.pop(call), Exception):
            raise result
        return result

    def kill(self, process):
        process.dead = True
        process.calls.clear()

    def _put(self, owner, value):
        self._objects.append((owner, pickle.dumps(value)))
        return len(self._objects) - 1

    def _get(self, name):
        owner, data = self._objects[name]
        return None if owner.dead else pickle.loads(data)


def connected(backend, workers, prefill_workers=0):
    """In this block, a job's cluster is `backend`."""
    cluster = nullcontext((backend, Allocation(workers, prefill_workers)))
    return patch("batchgen.cluster.answerer.connect", return_value=cluster)


def run_on(project, backend, workers, prefill_workers=0, reply=None, **options):
    """With the job's own model, or with a scripted one that writes `reply(prompt)`."""
    settings = [f"cluster.workers={workers}", f"cluster.prefill_workers={prefill_workers}"]
    options |= {"start_engine": Replier(reply)} if reply else {}
    with connected(backend, workers, prefill_workers):
        return run_job(load_job(project.file, settings=settings), Options(**options))
