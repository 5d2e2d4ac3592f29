"""Let compiled code call a kernel by its address, without compiling it again.

Numba copies the code of each callee into its caller and optimises the whole. PyTensor
and nutpie wrap a model in several layers, and each would spend seconds on the solvers.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import binding
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_VECTOR = types.float64[::1]


@cache
def link_by_address(kernel: Any) -> Callable[..., None]:
    """For a kernel of flat arrays, a function of their tuple that Numba code can call.

    The caller refers to the kernel by name alone, so it can be cached on disk, and it
    never goes stale when the kernel changes.
    """
    vectors = (_VECTOR,) * kernel.py_func.__code__.co_argcount
    return link_function(kernel, vectors, f"pmfield_{kernel.__name__}")


def link_function(function: Any, argument_types: tuple[Any, ...], symbol: str) -> Any:
    """Compile a Numba `function`, and return one that calls `symbol` with a tuple."""
    function.compile(argument_types)
    compiled = function.overloads[argument_types]
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    binding.add_symbol(symbol, address)
    result_type = compiled.signature.return_type

    def generate_call(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        convention = context.call_conv
        function_type = convention.get_function_type(result_type, argument_types)
        callee = cgutils.get_or_insert_function(builder.module, function_type, symbol)
        arrays = cgutils.unpack_tuple(builder, args[0])
        status, result = convention.call_function(
            builder, callee, result_type, argument_types, arrays
        )
        with cgutils.if_unlikely(builder, status.is_error):
            convention.return_status_propagate(builder, status)
        return result

    return intrinsic(
        lambda typing_context, arrays: (result_type(arrays), generate_call)
    )
