"""Progress bars on stderr, which appear only if the work turns out to be slow."""

import itertools
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

_DELAY_SECONDS = 5.0
_step_callback: ContextVar[Callable[[], None]] = ContextVar(
    "step_callback", default=lambda: None
)


@contextmanager
def report_progress(
    description: str, total: int | None
) -> Iterator[Callable[[int], None]]:
    """Yield a function to call with the number of steps that are complete."""
    deadline = time.monotonic() + _DELAY_SECONDS
    bar: Any = None

    def set_completed_count(count: int) -> None:
        nonlocal bar
        if bar is not None:
            bar.update(count - bar.n)
        elif time.monotonic() > deadline:
            # tqdm's own `delay` would start its monitor thread in every quick call.
            from tqdm import tqdm

            bar = tqdm(
                desc=description, total=total, initial=count, leave=False, mininterval=1
            )
            stack.callback(bar.close)

    with ExitStack() as stack:
        yield set_completed_count


@contextmanager
def count_steps(description: str) -> Iterator[None]:
    """Count the calls of `report_step`, for a search whose length is not known."""
    with report_progress(description, None) as set_completed_count:
        counts = itertools.count(1)
        with _step_callback.set(lambda: set_completed_count(next(counts))):
            yield


def report_step() -> None:
    _step_callback.get()()


def track_progress[T](items: Collection[T], description: str) -> Iterator[T]:
    """Yield `items`, and count each as a step."""
    with report_progress(description, len(items)) as set_completed_count:
        for count, item in enumerate(items, 1):
            yield item
            set_completed_count(count)
