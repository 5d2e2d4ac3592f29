import os
from pathlib import Path

import pytest
from distributed import LocalCluster

from comparisons.executor import Executor

TASKS = [{"run": run} for run in range(5)]


def draw_number(rng, run):
    return run, rng.random(), os.getpid()


def draw_unless_interrupted(rng, run, directory):
    if (Path(directory) / f"interrupt{run}").exists():
        raise KeyboardInterrupt
    with open(Path(directory) / "log", "a") as log:
        log.write(str(run))
    return rng.random()


def drop_process_ids(results):
    return [result[:2] for result in results]


def test_same_numbers_in_process_in_workers_and_on_dask(tmp_path):
    serial = Executor(3, tmp_path / "a", workers=1).map(draw_number, TASKS, "")
    local = Executor(3, tmp_path / "b", workers=2).map(draw_number, TASKS, "")
    with LocalCluster(
        n_workers=1, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        executor = Executor(3, tmp_path / "c", address=cluster.scheduler_address)
        remote = executor.map(draw_number, TASKS, "")
    assert (
        drop_process_ids(serial) == drop_process_ids(local) == drop_process_ids(remote)
    )
    assert [run for run, _ in drop_process_ids(serial)] == list(range(5))
    assert os.getpid() not in {pid for *_, pid in local + remote}


def test_numbers_depend_on_the_seed_and_task_alone(tmp_path):
    first = Executor(0, tmp_path / "a", 1).map(draw_number, TASKS, "")
    assert (
        Executor(0, tmp_path / "b", 1).map(draw_number, TASKS[:2:-1], "")
        == first[:2:-1]
    )
    other = Executor(1, tmp_path / "a", 1).map(draw_number, TASKS, "")
    assert len({value for _, value, _ in first + other}) == 10


def test_an_interrupted_study_repeats_nothing(tmp_path):
    tasks = [task | {"directory": str(tmp_path)} for task in TASKS]
    (tmp_path / "interrupt3").touch()
    with pytest.raises(KeyboardInterrupt):
        Executor(0, tmp_path / "checkpoints", 1).map(draw_unless_interrupted, tasks, "")
    (tmp_path / "interrupt3").unlink()
    executor = Executor(0, tmp_path / "checkpoints", 1)
    resumed = executor.map(draw_unless_interrupted, tasks, "")
    assert (tmp_path / "log").read_text() == "01234"

    executor.delete_checkpoints()
    assert executor.map(draw_unless_interrupted, tasks, "") == resumed
    assert (tmp_path / "log").read_text() == "0123401234"


def test_results_from_other_code_are_not_reused(tmp_path, monkeypatch):
    tasks = [{"run": 0, "directory": str(tmp_path)}]
    Executor(0, tmp_path, 1).map(draw_unless_interrupted, tasks, "")
    monkeypatch.setattr("comparisons.executor._hash_source_code", lambda: 0)
    Executor(0, tmp_path, 1).map(draw_unless_interrupted, tasks, "")
    assert (tmp_path / "log").read_text() == "00"
