"""Lets Triton's interpreter derive the types of a call once, and later run only its arithmetic.

A call of an operation, a helper or a kernel that never branches on a value is a straight line of
the interpreter's array operations, fixed by its arguments' types and constants. Triton runs it
while that line is recorded. Later calls with such arguments run the line, as a function of arrays.
"""

import re

import numpy as np
from triton.language import core
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

is_on = True  # A test that spies on a helper turns it off, since a line calls no helpers.

_CALLS_BEFORE_RECORDING = 2
_HAS_EFFECTS = re.compile("load|store|atomic|program")
_MAKES_HANDLES = re.compile(
    r"create_(?!split|barrier|inline_asm)|get_(?!.*_ty$)|(un|bin|tern)ary_op|cast_impl"
)
_BROADCASTS = {"create_splat", "create_broadcast"}
_ELEMENTWISE = {"unary_op", "binary_op", "ternary_op", "cast_impl", "create_fp_to_fp"}
_ELEMENTWISE |= {"create_addptr", "create_idiv", "create_bitcast"}
_PLAIN = {int, bool, str, type(None), type(...)}

_line = None  # the one that is being recorded


def replayed(function):
    """Wrap a function of Triton's tensors."""
    known = {}  # by signature: the number of calls so far, a line's function, or None

    def call(*args, **kwargs):
        if _line or not is_on:
            return function(*args, **kwargs)
        kwargs.pop("_semantic", None)
        arrays = []
        key = _signature(args, arrays)
        if kwargs:
            key = key, *kwargs, _signature(kwargs.values(), arrays)
        state = known.get(key, 0)
        if callable(state):
            return state(*arrays)
        if state == _CALLS_BEFORE_RECORDING:
            result, known[key] = _record(function, args, kwargs)
            return result
        known[key] = None if state is None else state + 1
        return function(*args, **kwargs)

    return call


def branching(function):
    """Wrap a function whose result a kernel may branch on, so that no line passes through it."""

    def call(*args):
        global _line
        _line = None
        return function(*args)

    return call


def _signature(values, arrays):
    """Describe all but the contents of the tensors, and add those to `arrays`."""
    key = []
    for value in values:
        kind = type(value)
        if kind is core.tensor:
            arrays.append(data := value.handle.data)
            key += value.type.name, data.dtype
        elif kind in _PLAIN:
            key += kind, value
        elif kind is core.constexpr:
            key += kind, _signature([value.value], arrays)
        elif isinstance(value, tuple | list | core.tuple):
            key += kind, _signature(value, arrays)
        elif kind is slice:
            key += kind, value.start, value.stop, value.step
        else:
            key += kind, repr(value) if isinstance(value, float | core.dtype) else value
    return tuple(key)


def _mapped(value, function):
    """Apply a function to each tensor, in the order of `_signature`."""
    if type(value) is core.tensor:
        return function(value)
    if type(value) in (tuple, list) or hasattr(type(value), "_fields"):
        return getattr(value, "_make", type(value))([_mapped(each, function) for each in value])
    return value


def _record(function, args, kwargs):
    """Run a call. Return its result, and its line's function unless it branched."""
    global _line
    _line = line = _Line()
    try:
        args = _mapped(args, line.add_input)
        kwargs = {name: _mapped(value, line.add_input) for name, value in kwargs.items()}
        result = function(*args, **kwargs)
        return result, line.finish(result) if _line else None
    finally:
        _line = None


class _Line:
    """The source of a function, in which each of the interpreter's handles is a variable.

    A broadcast is left to numpy where that can do it, so an array may be smaller than its handle's.
    """

    def __init__(self):
        self.is_in_step = False
        self._inputs, self._statements, self._globals = [], [], {"__name__": __name__}
        self._handles = {}  # by id: the handle, its variable, and the shape of that

    def add_input(self, tensor):
        """Return a copy, since a later call may get two tensors where this one got one twice."""
        handle = TensorHandle(tensor.handle.data, tensor.handle.dtype)
        self._inputs.append(self._define(handle, f"a{len(self._inputs)}"))
        return core.tensor(handle, tensor.type)

    def add_step(self, name, function, args, result):
        """Note a call that took and made handles."""
        handles = [each for each in args if type(each) is TensorHandle]
        variables = [self._handles[id(each)][1] for each in handles]
        shapes = [self._handles[id(each)][2] for each in handles]
        if name in _BROADCASTS and result.data.dtype == handles[0].data.dtype:
            self._define(result, variables[0], shapes[0])
        elif not _HAS_EFFECTS.search(name) and all(each in self._globals for each in variables):
            self._define(result, self._constant(result.data))
        elif name not in _ELEMENTWISE:
            arguments = ", ".join(self._argument(each, self._whole) for each in args)
            self._assign(result, f"{self._constant(function)}({arguments})")
        elif _is_plain_numpy(args[-1], handles, result):
            call = f"{self._constant(args[-1])}({', '.join(variables)})"
            self._statements.append(f"{self._define_next(result, shapes)} = {call}")
        else:
            arguments = ", ".join(self._argument(each, self._variable) for each in args)
            self._assign(result, f"{self._constant(function)}({arguments})", shapes)

    def finish(self, result):
        body = "\n    ".join([*self._statements, f"return {self._result(result)}"])
        exec(f"def line({', '.join(self._inputs)}):\n    {body}", self._globals)
        return self._globals["line"]

    def _define(self, handle, variable, shape=None):
        self._handles[id(handle)] = handle, variable, handle.data.shape if shape is None else shape
        return variable

    def _define_next(self, handle, shapes):
        shape = shapes and np.broadcast_shapes(*shapes)
        return self._define(handle, f"v{len(self._statements)}", shape)

    def _assign(self, handle, call, shapes=None):
        if handle is not None:
            call = f"{self._define_next(handle, shapes)} = {call}.data"
        self._statements.append(call)

    def _constant(self, value):
        self._globals[name := f"c{len(self._globals)}"] = value
        return name

    def _variable(self, handle):
        return self._handles[id(handle)][1]

    def _whole(self, handle):
        """Return an expression for the array in its full shape."""
        _, variable, shape = self._handles[id(handle)]
        if shape == handle.data.shape:
            return variable
        if variable in self._globals:
            return self._constant(handle.data)
        return f"{self._constant(_stretched)}({variable}, {handle.data.shape})"

    def _argument(self, value, array):
        if type(value) is not TensorHandle:
            return self._constant(value)
        return f"{self._constant(TensorHandle)}({array(value)}, {self._constant(value.dtype)})"

    def _result(self, value):
        if type(value) is core.tensor:
            fields, handle = dict(vars(value)), self._argument(value.handle, self._whole)
            return f"{self._constant(_tensor)}({self._constant(fields)}, {handle})"
        if type(value) in (tuple, list) or hasattr(type(value), "_fields"):
            make = self._constant(getattr(value, "_make", type(value)))
            return f"{make}([{', '.join(map(self._result, value))}])"
        assert type(value) in _PLAIN or isinstance(value, float | core.constexpr | core.dtype)
        return self._constant(value)


def _is_plain_numpy(operator, handles, result):
    """Return whether the builder only applied a function of numpy. It widens narrow floats."""
    return (
        callable(operator)
        and not any(each.dtype.is_floating() and each.data.dtype.kind == "u" for each in handles)
        and operator(*(each.data for each in handles)).dtype == result.data.dtype
    )


def _stretched(array, shape):
    whole = np.empty(shape, array.dtype)
    whole[...] = array
    return whole


def _tensor(fields, handle):
    tensor = object.__new__(core.tensor)
    tensor.__dict__ = {**fields, "handle": handle}
    return tensor


def install():
    """Call this once the builder's methods are final, and before any kernel runs."""
    for name, method in list(vars(InterpreterBuilder).items()):
        # Most operations only name a function of numpy to one of the elementwise methods.
        delegates = callable(method) and _ELEMENTWISE.intersection(method.__code__.co_names)
        if _MAKES_HANDLES.match(name) and not (delegates and method.__name__ == "<lambda>"):
            setattr(InterpreterBuilder, name, _as_step(name, method))

    reductions = interpreter.ReduceScanOpInterface
    apply, split = reductions.apply, InterpreterBuilder.create_split
    half = _as_step("half", lambda builder, handle, index: split(builder, handle)[index])
    InterpreterBuilder.create_split = lambda *args: (half(*args, 0), half(*args, 1))
    made = {}

    def reduce_handle(reduction, handle, type):
        (result,) = apply(reduction, (core.tensor(handle, type),))
        made["type"] = result.type
        return result.handle

    def reduce(reduction, tensor):
        return core.tensor(step(reduction, tensor.handle, tensor.type), made["type"])

    step, reductions.apply = _as_step("reduce", reduce_handle), reduce


def _as_step(name, function):
    def step(*args):
        if not (line := _line) or line.is_in_step:
            return function(*args)
        line.is_in_step = True
        result = function(*args)
        line.is_in_step = False
        line.add_step(name, function, args, result)
        return result

    return step
