"""Run a kernel as plain Python until its compiled code is in the disk cache.

A kernel is compiled at once if its input is large, or when it has used up a time budget
in proportion to its compile time. So inner loops soon run compiled, inside callers that
are still interpreted. Everything else is compiled by a background process.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property, partial
from time import thread_time
from types import FunctionType
from typing import Any

import numba
import numpy as np
from numba.core import event

from pmfield.kernels.background import request_compilation

_MAX_ELEMENT_COUNT = 200_000  # One interpreted loop over these takes about a second.
_SECONDS_PER_BYTE = 6e-5  # Of bytecode. Compiling takes about three times as long.
_OVERHEAD_BYTES = 500  # The fixed cost of compiling a kernel, in the same unit.
_OUTERMOST_SECONDS = 3.0  # Added for a kernel that the background process will compile.
_DISPATCH_SECONDS = 5e-5  # To look up an outermost call, and to copy its arguments.
_POLL_INTERVAL_SECONDS = 0.02  # Of interpreting, between reads of the cache's index.
_NOTICE_SECONDS = 5.0  # A shorter time in the interpreter is not reported.
# Numba promotes narrower scalars, and NumPy does not.
_INTERPRETABLE_DTYPES = np.float64, np.int64, np.bool_


class _ThreadState(threading.local):
    deadline = np.inf  # Of the outermost interpreted call.
    interpreted_seconds = 0.0
    compile_seconds = 0.0

    @property
    def is_interpreting(self) -> bool:
        return self.deadline < np.inf

    def read_clock(self) -> float:
        """Return the thread's CPU time, without that of compiling."""
        return thread_time() - self.compile_seconds


_state = _ThreadState()


class TieredKernel:
    """Takes over a dispatcher's calls for which it has loaded no compiled code."""

    def __init__(self, dispatcher: Any) -> None:
        self._dispatcher = dispatcher
        self._load_or_compile = dispatcher._compile_for_args
        self._used_seconds = 0.0
        self._next_poll_seconds = 0.0
        dispatcher._compile_for_args = self._select_implementation
        dispatcher.tiering = self

    @cached_property
    def budget_seconds(self) -> float:
        """It includes those of the callees, which are compiled into this kernel."""
        function = self._dispatcher.py_func
        callees = map(function.__globals__.get, function.__code__.co_names)
        byte_count = _OVERHEAD_BYTES + len(function.__code__.co_code)
        return _SECONDS_PER_BYTE * byte_count + _sum_budgets(callees)

    def _select_implementation(self, *arguments: Any) -> Callable[..., Any]:
        # An argument may itself be a kernel.
        budget_seconds = self.budget_seconds + _sum_budgets(arguments)
        remaining_seconds = budget_seconds - self._used_seconds
        if _state.is_interpreting:
            if remaining_seconds > 0 and not self._poll_cache(arguments):
                return self._interpret
            return self._compile(*arguments)
        timeout = remaining_seconds + _OUTERMOST_SECONDS
        is_eligible = _is_interpreter_enabled() and _is_interpretable(arguments)
        if timeout > 0 and is_eligible and not self._poll_cache(arguments):
            return partial(self._interpret_or_compile, timeout)
        return self._compile(*arguments)

    def _poll_cache(self, arguments: tuple[Any, ...]) -> bool:
        """Return whether the call is cached. Request an outermost one that is not."""
        dispatcher = self._dispatcher
        if self._used_seconds < self._next_poll_seconds:
            return False
        if not dispatcher.stats.cache_path:
            return False
        # This reads the cache's index without its lock, which a compiler may hold.
        signature = tuple(map(numba.typeof, arguments))
        key = dispatcher._cache._index_key(signature, dispatcher.targetctx.codegen())
        if key in dispatcher._cache._cache_file._load_index():
            return True
        self._next_poll_seconds = self._used_seconds + _POLL_INTERVAL_SECONDS
        if not _state.is_interpreting:
            request_compilation(dispatcher, signature)
        return False

    def _compile(self, *arguments: Any) -> Callable[..., Any]:
        start = thread_time()
        compiled = self._load_or_compile(*arguments)
        _state.compile_seconds += thread_time() - start
        return compiled

    def _interpret_or_compile(self, timeout: float, *arguments: Any) -> Any:
        """Interpret an outermost call. If that fails, undo it and run it compiled."""
        self._used_seconds += _DISPATCH_SECONDS
        restore_arguments = _snapshot_arguments(arguments)
        start = _state.read_clock()
        _state.deadline = start + timeout
        try:
            with np.errstate(all="ignore"):
                return _convert_scalars(self._interpret(*arguments))
        except Exception:  # A timeout, or an overflow that would be inf if compiled.
            restore_arguments()
        finally:
            _state.deadline = np.inf
            _state.interpreted_seconds += _state.read_clock() - start
            if _state.interpreted_seconds > _NOTICE_SECONDS:
                _log_notice()
        return self._compile(*arguments)(*arguments)

    def _interpret(self, *arguments: Any) -> Any:
        start = _state.read_clock()
        try:
            return self._function(*arguments)
        finally:
            self._used_seconds += _state.read_clock() - start

    @cached_property
    def _function(self) -> Callable[..., Any]:
        """The kernel's source function, with a timeout at the start of each loop."""
        function = self._dispatcher.py_func
        namespace = function.__globals__ | {"range": _create_range_before_deadline}
        return FunctionType(function.__code__, namespace)


def _sum_budgets(values: Iterable[Any]) -> float:
    return sum(x.tiering.budget_seconds for x in values if hasattr(x, "tiering"))


def _create_range_before_deadline(*arguments: int) -> range:
    indices = range(*arguments)
    if len(indices) > _MAX_ELEMENT_COUNT or _state.read_clock() > _state.deadline:
        raise TimeoutError
    return indices


def _is_interpreter_enabled() -> bool:
    # The workers of a pool do bulk work, and must not each start a compiler process.
    is_pool_worker = multiprocessing.parent_process() is not None
    return not is_pool_worker and os.environ.get("PMFIELD_INTERPRET") != "0"


def _is_interpretable(arguments: tuple[Any, ...]) -> bool:
    values = _flatten(arguments)
    arrays = [
        np.asarray(x) for x in values if not isinstance(x, np.random.Generator | None)
    ]
    is_small = sum(array.size for array in arrays) <= _MAX_ELEMENT_COUNT
    return is_small and all(array.dtype in _INTERPRETABLE_DTYPES for array in arrays)


def _snapshot_arguments(arguments: tuple[Any, ...]) -> Callable[[], None]:
    """Return a function that undoes any later change to the arrays and generators."""
    values = list(_flatten(arguments))
    arrays = [(x, x.copy()) for x in values if isinstance(x, np.ndarray)]
    generators = [x.bit_generator for x in values if isinstance(x, np.random.Generator)]
    states = [generator.state for generator in generators]

    def restore_arguments() -> None:
        for array, original in arrays:
            if array.flags.writeable:
                array[...] = original
        for generator, state in zip(generators, states, strict=True):
            generator.state = state

    return restore_arguments


def _flatten(value: Any) -> Iterator[Any]:
    if isinstance(value, tuple):
        for item in value:
            yield from _flatten(item)
    else:
        yield value


def _convert_scalars(value: Any) -> Any:
    """Replace NumPy's scalars by Python's, which compiled code returns."""
    if isinstance(value, tuple):
        return tuple.__new__(type(value), map(_convert_scalars, value))
    if isinstance(value, list):
        return list(map(_convert_scalars, value))
    return value.item() if isinstance(value, np.generic) else value


@cache
def _log_notice() -> None:
    logging.getLogger("pmfield").warning(
        "pmfield is compiling code that it has not needed before, so calls are slow "
        "for up to half a minute. The result is kept for later runs."
    )


class _CompilationNotice(event.Listener):
    """Reports a cache miss that makes the caller wait for a whole kernel."""

    def on_start(self, compile_event: event.Event) -> None:
        is_kernel = hasattr(compile_event.data["dispatcher"], "tiering")
        if is_kernel and not _state.is_interpreting:
            _log_notice()

    def on_end(self, compile_event: event.Event) -> None:
        pass


event.register("numba:compile", _CompilationNotice())
