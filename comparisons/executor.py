"""Independent seeded runs with checkpoints, in local processes or on Dask."""

import hashlib
import json
import multiprocessing
import pickle
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from concurrent import futures
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

import pmfield as pmf

type Task = Mapping[str, Any]
type TimedResult = tuple[Any, float]  # A task's return value, and its CPU seconds.


@dataclass
class Executor:
    """Runs tasks, and saves each result as it arrives so that a study can resume.

    ``workers`` is the number of local processes: 0 is one per core, and 1 runs in
    this process. With an ``address``, the Dask scheduler there does the work.
    """

    seed: int
    checkpoint_directory: Path
    workers: int = 0
    address: str | None = None
    cpu_seconds: float = field(default=0.0, init=False)
    _checkpoint_paths: set[Path] = field(default_factory=set, init=False)

    def map[T](
        self, function: Callable[..., T], tasks: Iterable[Task], label: str
    ) -> list[T]:
        """Return ``function(rng, **task)`` for each task, in the order of the tasks.

        ``function`` must be defined at module level, and tasks must be serialisable as
        JSON. ``rng`` depends only on the seed and the task, so replicates need a key
        such as ``run`` that distinguishes them.
        """
        tasks = list(tasks)
        self.checkpoint_directory.mkdir(parents=True, exist_ok=True)
        paths = [self._get_checkpoint_path(function, task) for task in tasks]
        unfinished = {p: t for p, t in zip(paths, tasks, strict=True) if not p.exists()}
        finished_count = len(tasks) - len(unfinished)
        with closing(self._run_tasks(function, unfinished)) as results:
            for path, result in tqdm(
                results, label, len(tasks), initial=finished_count
            ):
                # Renaming is atomic, so an interruption leaves no partial file.
                temporary_path = path.with_suffix(".partial")
                temporary_path.write_bytes(pickle.dumps(result))
                temporary_path.replace(path)
        self._checkpoint_paths.update(paths)
        timed_results = [pickle.loads(path.read_bytes()) for path in paths]
        self.cpu_seconds += sum(seconds for _, seconds in timed_results)
        return [value for value, _ in timed_results]

    def delete_checkpoints(self) -> None:
        """Delete the checkpoints of a study that has finished."""
        while self._checkpoint_paths:
            self._checkpoint_paths.pop().unlink(missing_ok=True)

    def _get_checkpoint_path(self, function: Callable[..., Any], task: Task) -> Path:
        name = f"{function.__module__}.{function.__qualname__}"
        key = _hash_json([_hash_source_code(), name, self.seed, task])
        return self.checkpoint_directory / f"{key:032x}.pickle"

    def _run_tasks(
        self, function: Callable[..., Any], unfinished: Mapping[Path, Task]
    ) -> Generator[tuple[Path, TimedResult]]:
        if self.workers == 1 and self.address is None:
            for path, task in unfinished.items():
                yield path, _run_task(function, self.seed, task)
            return
        with self._open_pool() as pool:
            pending = {
                pool.submit(_run_task, function, self.seed, task): path
                for path, task in unfinished.items()
            }
            try:
                for future in futures.as_completed(pending):
                    yield pending[future], future.result()
            finally:
                for future in pending:
                    future.cancel()

    @contextmanager
    def _open_pool(self) -> Iterator[futures.Executor]:
        if self.address is None:
            # Forking a process that has run Numba or nutpie threads is unsafe.
            spawn = multiprocessing.get_context("spawn")
            with futures.ProcessPoolExecutor(self.workers or None, spawn) as pool:
                yield pool
        else:
            from distributed import Client

            with Client(self.address, set_as_default=False) as client:
                yield client.get_executor(pure=False)


def _run_task(function: Callable[..., Any], seed: int, task: Task) -> TimedResult:
    start = time.process_time()
    value = function(np.random.default_rng([seed, _hash_json(task)]), **task)
    return value, time.process_time() - start


def _hash_json(value: Any) -> int:
    text = json.dumps(value, sort_keys=True).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=16).digest())


@cache
def _hash_source_code() -> int:
    """Hash the code, so that checkpoints from before an edit are not reused."""
    roots = Path(pmf.__file__).parent, Path(__file__).parent
    files = [file for root in roots for file in sorted(root.rglob("*.py"))]
    return _hash_json([file.read_text("utf-8") for file in files])
