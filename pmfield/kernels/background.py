"""A child process that compiles kernels into the disk cache. It ends with its parent.

A thread would compete for the GIL, and could not be stopped inside LLVM.
"""

import atexit
import os
import pickle
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import import_module
from queue import SimpleQueue
from threading import Lock, Thread
from typing import Any

_request_lock = Lock()


@cache
def request_compilation(kernel: Any, signature: Any) -> None:
    request = pickle.dumps((kernel.__module__, kernel.__name__, signature))
    # If the child has failed, or the pipe was closed by a fork, this process compiles
    # each kernel that it uses enough.
    with _request_lock, suppress(OSError, ValueError):
        _start_child().stdin.write(request)


def serve_requests() -> None:
    """Compile the requests on stdin in order, and exit as soon as it is closed."""
    requests: SimpleQueue[Any] = SimpleQueue()

    def read_requests() -> None:
        try:
            while True:
                requests.put(pickle.load(sys.stdin.buffer))
        finally:
            os._exit(0)

    Thread(target=read_requests, daemon=True).start()
    while True:
        module, name, signature = requests.get()
        getattr(import_module(module), name).compile(signature)


@cache
def _start_child() -> Any:
    # A child that interpreted a kernel would start a child of its own, without end.
    variables = {
        "PMFIELD_INTERPRET": "0",
        "PYTHONPATH": os.pathsep.join(map(str, sys.path)),
    }
    child = subprocess.Popen(
        [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve_requests()"],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        env=os.environ | variables,
        start_new_session=True,  # Ctrl-C in a notebook must not stop it.
    )
    atexit.register(child.communicate)
    atexit.register(child.kill)
    if hasattr(os, "register_at_fork") and child.stdin:
        os.register_at_fork(after_in_child=child.stdin.close)
    return child
