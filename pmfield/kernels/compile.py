"""The decorators that compile kernels: cached on disk, without the GIL or fast-math.

Numba's cache has two gaps, which this module closes. It checks only the kernel's own
source file, so it misses a change to a callee in another file. And processes that save
different signatures of one kernel at once can give them the same data file.
"""

import gc
import os
import re
import zlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from filelock import FileLock
from llvmlite.binding import ffi
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from pmfield.kernels.tiering import TieredKernel

Array = NDArray[np.float64]

_SOURCE_ROOT = Path(__file__).parents[2]
# It replaces this file's checksum, so that an edit here does not recompile every
# kernel. Change it to any other number whenever you change a compiler option.
_OPTIONS_HASH = 0x47EAA6E5


def kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile with IEEE arithmetic and fused multiply-adds."""
    # Left unset, `fastmath` would be inherited from a caller that PyTensor compiles.
    return _create_dispatcher(function, fastmath={"contract"})


def short_kernel[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that keeps the GIL, because a call takes microseconds.

    If it released the GIL, threads would alternate in their Python code and so reach
    their long kernels together, which leaves the interpreter idle.
    """
    return _create_dispatcher(function, fastmath={"contract"}, nogil=False)


def inlined[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that Numba inlines into the kernels that call it.

    Numba optimises a callee again in each of its callers, so inlining saves compile
    time. It also lets a cached function take a kernel as an argument.
    """
    return _create_dispatcher(function, fastmath={"contract"}, inline="always")


def reduction[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel whose sums may be reordered, so that they vectorise."""
    return _create_dispatcher(function, fastmath={"contract", "reassoc"})


def nonallocating[F: Callable[..., Any]](function: F) -> F:
    """Compile a kernel that creates no array, without counting references to any.

    Those atomic counts take a tenth of the time of a solve on a small grid.
    """
    return _create_dispatcher(function, fastmath={"contract"}, _nrt=False)


@cache
def source_hash(module: str) -> int:
    """Return a checksum of a kernel module and, recursively, of those that it imports.

    Imports must have the form `from pmfield.kernels.<module> import <names>`.
    """
    if module == __name__:
        return _OPTIONS_HASH
    source = (_SOURCE_ROOT / f"{module.replace('.', '/')}.py").read_bytes()
    imported = re.findall(rb"^from (pmfield\.kernels\.[\w.]+) import", source, re.M)
    imported_hashes = [source_hash(name.decode()) for name in imported]
    return zlib.crc32(source + repr(imported_hashes).encode())


def _create_dispatcher[F: Callable[..., Any]](function: F, **options: Any) -> F:
    if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
        # Compiled code overflows and divides by zero without a warning.
        return np.errstate(all="ignore")(function)
    # Cache files are named after `__qualname__`, so an edit to a callee renames them.
    function.__qualname__ += f"_{source_hash(function.__module__):x}"
    defaults = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    jit = partial(numba.njit, **(defaults | options))
    try:
        dispatcher: Any = jit(cache=True)(function)
    except RuntimeError:  # No cache directory is writable.
        dispatcher = jit()(function)
    else:
        lock_name = f"{function.__module__}.{function.__name__}.lock"
        path = Path(dispatcher.stats.cache_path) / lock_name
        dispatcher.compile = partial(_compile_exclusively, dispatcher.compile, path)
    TieredKernel(dispatcher)
    return cast(F, dispatcher)


def _compile_exclusively(
    load_or_compile: Callable[[Any], Any], lock_path: Path, signature: Any
) -> Any:
    """Load or compile one signature of a kernel, in one process at a time."""
    # No kernel is recursive, so nested locks cannot deadlock. The FileLock is new on
    # each call, because a forked process cannot use an instance that it inherited.
    with global_compiler_lock, FileLock(lock_path):
        # Garbage collection would take an eighth of the compile time.
        was_gc_enabled = gc.isenabled()
        gc.disable()
        try:
            return load_or_compile(signature)
        finally:
            if was_gc_enabled:
                gc.enable()


# A child process would inherit a lock that another thread holds, with no thread to
# release it. So a fork waits for Numba's lock and then LLVM's. Hooks run before a fork
# in reverse order of registration, so these precede those of filelock and logging,
# whose locks the compiling thread still needs.
if hasattr(os, "register_at_fork"):
    for _lock in (ffi.lib._lock, global_compiler_lock):
        _release = partial(_lock.__exit__, None, None, None)
        os.register_at_fork(
            before=_lock.__enter__, after_in_parent=_release, after_in_child=_release
        )
