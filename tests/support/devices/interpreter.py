"""Makes Triton's interpreter faster, by leaving out work that changes no result."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from triton.language import core, semantic
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter


def hasten():
    # It would check each integer operation for overflow, and then ignore the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It runs one kernel at a time, so there is nothing to wait for. It could not run the assembly.
    gdc.gdc_wait = gdc.gdc_launch_dependents = lambda: None
    _patch_the_language_once()
    _remember_types()
    _remember_broadcasts()
    _remember_promotions()
    interpreter.TensorHandle.__post_init__ = lambda self: None  # which only checks the interpreter


def _patch_the_language_once():
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            # Triton 3.6 converts a whole array here, which numpy 2.4 no longer allows.
            core.tensor.__index__ = lambda self: int(self.handle.data.item())
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_once


def _remember_types():
    """Every operation would derive the same few types, shapes and numpy dtypes again."""
    init_type, init_tensor = core.block_type.__init__, core.tensor.__init__
    numpy_dtype, dtypes, types, tensors = interpreter._get_np_dtype, {}, {}, {}

    def block_type(self, element_ty, shape):
        key = element_ty.name, *(getattr(size, "value", size) for size in shape)
        if key not in types:
            init_type(self, element_ty, shape)
            types[key] = vars(self)
        self.__dict__ = types[key]

    def tensor(self, handle, type):
        if type.name not in tensors:
            init_tensor(self, None, type)
            tensors[type.name] = vars(self)
        self.__dict__ = {**tensors[type.name], "handle": handle}

    def get_np_dtype(type):
        if type.name not in dtypes:
            dtypes[type.name] = numpy_dtype(type)
        return dtypes[type.name]

    core.block_type.__init__, core.tensor.__init__ = block_type, tensor
    interpreter._get_np_dtype = get_np_dtype


def _remember_broadcasts():
    """Triton derives the types for each pair of operands' types once, and numpy does the rest."""
    slow, known = semantic.TritonSemantic.broadcast_impl_value, {}

    def stretched(value, type, shape):
        if shape is None:
            return value
        data = np.broadcast_to(value.handle.data, shape)
        return core.tensor(interpreter.TensorHandle(data, value.handle.dtype), type)

    def broadcast(self, left, right):
        if hows := known.get(key := (left.type.name, right.type.name)):
            return stretched(left, *hows[0]), stretched(right, *hows[1])
        made = slow(self, left, right)
        known[key] = [
            (new.type, None if new is old else new.handle.data.shape)
            for new, old in zip(made, (left, right), strict=True)
        ]
        return made

    semantic.TritonSemantic.broadcast_impl_value = broadcast


_OPERATORS = {
    **dict.fromkeys(["add", "radd"], np.add),
    **dict.fromkeys(["mul", "rmul"], np.multiply),
    "sub": np.subtract,
    "and": np.bitwise_and,
    "mod": np.fmod,
    "floordiv": lambda a, b: (a - np.fmod(a, b)) // b,  # which rounds as C does
    "lt": np.less,
    "gt": np.greater,
    "ge": np.greater_equal,
}


def _remember_promotions():
    """Most time goes on deriving the type of a sum, a product or a comparison.

    So Triton itself runs the first operation on each pair of integer, pointer or float32 types, and
    numpy runs the later ones, with the type that Triton gave.
    """
    patch = interpreter._patch_lang

    def shortcut(slow, operator):
        known = {}

        def run(left, right):
            value = right.value if type(right) is core.constexpr else right
            is_tensor = type(value) is core.tensor
            if not (is_tensor or (type(value) is int and 0 <= value < 2**31)):
                return slow(left, right)
            key = left.type.name, value.type.name if is_tensor else None
            if how := known.get(key):
                a, b = left.handle.data, value.handle.data if is_tensor else value
                result, dtype, handle_type, step = how
                data = (
                    a + np.multiply(b, step, dtype=np.int64).view(dtype) if step else operator(a, b)
                )
                return core.tensor(interpreter.TensorHandle(data, handle_type), result)
            made = slow(left, right)
            kinds = [each.dtype for each in (left, value)[left.dtype.is_ptr() : 1 + is_tensor]]
            are_bools = len(kinds) == 2 and all(each.is_bool() for each in kinds)
            are_floats = all(each.is_fp32() for each in kinds)
            if are_bools or are_floats or all(each.is_int_signed() for each in kinds):
                step = left.dtype.is_ptr() and left.dtype.element_ty.primitive_bitwidth // 8
                known[key] = made.type, made.handle.data.dtype, made.handle.dtype, step
                fast = run(left, right).handle.data
                if fast.dtype != made.handle.data.dtype or not np.array_equal(
                    fast, made.handle.data
                ):
                    known[key] = None
            return made

        return run

    def patch_with_shortcuts(function):
        scope = patch(function)
        for name, operator in _OPERATORS.items():
            method = getattr(core.tensor, f"__{name}__")
            if method.__module__ != __name__:
                setattr(core.tensor, f"__{name}__", shortcut(method, operator))
        return scope

    interpreter._patch_lang = patch_with_shortcuts
