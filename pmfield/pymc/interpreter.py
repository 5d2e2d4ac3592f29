"""Run a graph with NumPy, for functions that are called too rarely to compile."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.graph import Apply, Variable
from pytensor.link.vm import VMLinker
from pytensor.scalar import Clip, Second, Softplus
from pytensor.tensor.elemwise import DimShuffle, Elemwise


def compile_quickly(inputs: Sequence[Variable], outputs: Any) -> Callable[..., Any]:
    """Return a function that runs in Python. It is slow, but needs no compilation."""
    linker = _NumpyLinker(allow_gc=False, use_cloop=False, c_thunks=False)
    mode = pytensor.compile.Mode(linker, "None")
    function = pytensor.function(inputs, outputs, mode=mode, on_unused_input="ignore")
    return np.errstate(all="ignore")(lambda *values: function(*values))


class _NumpyLinker(VMLinker):
    """Calls NumPy directly where PyTensor's own checks take longer than the work."""

    def make_vm(self, nodes: Any, thunks: Any, *args: Any) -> Any:
        for index, (node, thunk) in enumerate(zip(nodes, thunks, strict=True)):
            if function := _find_numpy_function(node):
                thunks[index] = _build_thunk(function, node, thunk)
        return super().make_vm(nodes, thunks, *args)


def _find_numpy_function(node: Apply) -> Callable[..., Any] | None:
    op = node.op
    if isinstance(op, DimShuffle) and not op.drop:
        index = (*(None if k == "x" else slice(None) for k in op.new_order), ...)
        return lambda x: x.transpose(op.shuffle)[index]
    # With a signature, PyTensor stops NumPy from computing in half precision.
    if not isinstance(op, Elemwise) or hasattr(node.tag, "sig"):
        return None
    if isinstance(op.scalar_op, Second):
        return lambda x, y: np.full(np.broadcast(x, y).shape, y)
    # PyTensor would loop over these two in Python.
    if isinstance(op.scalar_op, Softplus):
        return lambda x: np.logaddexp(0.0, x)
    if isinstance(op.scalar_op, Clip):
        return np.clip
    if op.nfunc and op.nfunc_spec[1:] == (len(node.inputs), 1):
        return op.nfunc
    return getattr(node.tag, "ufunc", None) if len(node.outputs) == 1 else None


def _build_thunk(function: Callable[..., Any], node: Any, original: Any) -> Any:
    inputs, [output], dtype = original.inputs, original.outputs, node.outputs[0].dtype

    def thunk() -> None:
        output[0] = np.asarray(function(*[cell[0] for cell in inputs]), dtype)

    vars(thunk).update(vars(original))
    return thunk
