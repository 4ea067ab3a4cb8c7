"""A *job* is a kernel bound to its arguments, which any thread can run without the interpreter.

A kernel's first parameter is the thread that runs it, with which it claims tasks until none is
left. A job is a row of words: the kernel's address, its number of tasks, and then the arguments.
"""

# mypy: disallow-untyped-decorators=False
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from stage.kernels.cpu.primitives.jit import Array, Pointer, entry, helper
from stage.kernels.cpu.primitives.simd import address

Thread = tuple[Pointer, int]  # its pool's shared words, and its number
Kernel = Callable[[Array, tuple[Any, ...]], None]  # fills a job

_FUNCTION, TASKS, _ARGUMENTS = range(3)
_JOB_WORDS = 160
_WORDS = types.CPointer(types.intp)
_THREAD = types.Tuple((_WORDS, types.intp))
_WORD = cgutils.intp_t
_RUNNER = ir.FunctionType(cgutils.bool_t, [_WORD.as_pointer(), _WORD.as_pointer(), _WORD])


def kernel(body: Callable[..., None]) -> Kernel:
    """Declare a kernel. It gets a copy of `_fill` under its own name, as numba caches by name."""
    fill = FunctionType(_fill.__code__, globals() | {"_BODY": helper(body)})
    fill.__module__, fill.__qualname__ = body.__module__, f"{body.__module__}.{body.__name__}"
    return entry(fill)


def bind(kernel: Kernel, tasks: int, arguments: tuple[Any, ...]) -> Array:
    """Return a table of one job, which does not keep its arguments alive."""
    jobs = np.empty((1, _JOB_WORDS), np.intp)
    kernel(jobs, arguments)
    jobs[0, TASKS] = tasks
    return jobs


_BODY: Any = None


def _fill(jobs: Array, arguments: tuple[Any, ...]) -> None:
    _write(address(jobs, (0,)), _BODY, arguments)


@intrinsic
def _write(typing: Any, job: Any, body: Any, arguments: Any) -> Any:
    signature = body.get_call_type(typing, (_THREAD, *arguments), {})

    def generate(context: Any, builder: Any, _: Any, args: Any) -> None:
        packed = _without_owners(context, builder, args[2], arguments)
        assert context.get_abi_sizeof(packed.type) <= (_JOB_WORDS - _ARGUMENTS) * _WORD.width // 8
        builder.store(packed, _arguments(builder, args[0], packed.type))
        runner = _emit_runner(context, builder.module, body, signature, packed.type)
        builder.store(builder.ptrtoint(runner, _WORD), builder.gep(args[0], [_WORD(_FUNCTION)]))

    return types.void(job, body, arguments), generate


def _emit_runner(context: Any, module: Any, body: Any, signature: Any, packed: Any) -> Any:
    """Emit a function that calls the body with a job's arguments, and tells whether it raised."""
    compiled = body.dispatcher.get_compile_result(signature)
    context.add_linking_libs([compiled.library])
    runner = ir.Function(module, _RUNNER, f"run.{compiled.fndesc.mangled_name}")
    runner.linkage = "internal"
    builder, (job, *thread) = ir.IRBuilder(runner.append_basic_block()), runner.args
    given = cgutils.unpack_tuple(builder, builder.load(_arguments(builder, job, packed)))
    given.insert(0, context.make_tuple(builder, _THREAD, thread))
    status, _ = context.call_internal_no_propagate(builder, compiled.fndesc, signature, given)
    builder.ret(status.is_error)
    return runner


def _arguments(builder: Any, job: Any, kind: Any) -> Any:
    return builder.bitcast(builder.gep(job, [_WORD(_ARGUMENTS)]), kind.as_pointer())


def _without_owners(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """Strip arrays of their reference counts, which end with the call, and threads would share."""
    if isinstance(kind, types.Array):
        view = context.make_array(kind)(context, builder, value)
        view.meminfo, view.parent = view.meminfo.type(None), view.parent.type(None)
        return view._getvalue()
    if isinstance(kind, types.BaseTuple):
        items = zip(cgutils.unpack_tuple(builder, value), kind, strict=True)
        stripped = [_without_owners(context, builder, *item) for item in items]
        return context.make_tuple(builder, kind, stripped)
    return value


@intrinsic
def run_fails(_: Any, job: Any, shared: Any, number: Any) -> Any:
    """Run a job's kernel as one thread of a pool, and return whether it raised."""

    def generate(_c: Any, builder: Any, _s: Any, args: Any) -> Any:
        location = builder.load(builder.gep(args[0], [_WORD(_FUNCTION)]))
        return builder.call(builder.inttoptr(location, _RUNNER.as_pointer()), args)

    return types.boolean(_WORDS, _WORDS, types.intp), generate
