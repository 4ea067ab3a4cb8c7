"""Makes Triton's interpreter faster, by leaving out work that changes no result."""

import sys
import threading
from dataclasses import replace
from functools import cache
from itertools import product
from types import SimpleNamespace

import numpy as np
import triton.language as tl
from triton.language import core, semantic
from triton.language.extra.cuda import gdc
from triton.runtime import interpreter

from tests.support.devices import replay


def hasten():
    # It would check each integer operation for overflow, and then ignore the answer.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    # It runs one kernel at a time, so there is nothing to wait for. It could not run the assembly.
    gdc.gdc_wait = gdc.gdc_launch_dependents = lambda: None
    interpreter.TensorHandle.__init__ = _make_handle
    _remember_types()
    _reach_memory_through_numpy()
    replay.install()
    _replay_the_language()
    _replay_kernels()


def _make_handle(handle, data, dtype):
    """Triton's own would also check the interpreter."""
    handle.data, handle.dtype, handle.attr = data, dtype, {}


def _replay_the_language():
    """Triton would patch its language again for each call of a kernel or a helper."""
    patch, patch_attribute, patched = interpreter._patch_lang, interpreter._patch_attr, set()

    def patch_operation(owner, name, *rest):
        patch_attribute(owner, name, *rest)
        setattr(owner, name, replay.replayed(getattr(owner, name)))

    read_truth = replay.branching(lambda tensor: bool(tensor.handle.data))

    def is_true(tensor):
        """Triton's own code asks only whether an optional tensor was given."""
        return sys._getframe(1).f_globals is vars(semantic) or read_truth(tensor)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
            core.tensor.__bool__ = is_true
            # Triton 3.6 converts a whole array here, which numpy 2.4 no longer allows.
            core.tensor.__index__ = replay.branching(lambda self: int(self.handle.data.item()))
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang, interpreter._patch_attr = patch_once, patch_operation


def _replay_kernels():
    """A launch would also read the kernel's signature again, and copy its tensors to the host."""
    builder, lock = interpreter.interpreter_builder, threading.Lock()

    def launch_alone(*args, **kwargs):
        """The interpreter has one program id, and one line is recorded at a time."""
        with lock:
            launch(*args, **kwargs)

    @cache
    def prepared(kernel):
        interpreter._patch_lang(kernel.fn)
        function = kernel.rewrite()
        constants = interpreter.GridExecutor(function, kernel.arg_names, None).constexprs
        return replay.replayed(function), set(constants)

    def launch(kernel, *args, grid, warmup, **kwargs):
        program, constants = prepared(kernel)
        given = dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        args = [
            given[name] if name in constants else interpreter._implicit_cvt(given[name])
            for name in kernel.arg_names
        ]
        builder.set_grid_dim(*(grid := (*grid, 1, 1)[:3]))
        for builder.grid_idx in product(*map(range, grid)):
            program(*args)

    interpreter.InterpretedFunction.run = launch_alone
    interpreter.InterpretedFunction.__call__ = lambda self, *a, **k: prepared(self)[0](*a, **k)
    tl.str_to_ty = cache(tl.str_to_ty)


def _reach_memory_through_numpy():
    """Triton's own loops take 30 ns for each element, masked or not."""

    @cache
    def memory(dtype):
        """Return an array whose element `n` begins at the address `n + 1`."""
        layout = {"shape": (2**56,), "strides": (1,), "typestr": dtype.str, "data": (1, False)}
        return np.asarray(SimpleNamespace(__array_interface__=layout))

    def load(pointers, mask, other, dtype):
        values, mask = np.array(other, dtype), mask.astype(bool, copy=False)
        values[mask] = memory(dtype)[pointers[mask].view(np.int64) - 1]
        return values

    def store(pointers, values, mask):
        mask = mask.astype(bool, copy=False)
        memory(values.dtype)[pointers[mask].view(np.int64) - 1] = values[mask]

    interpreter._interpreter.load, interpreter._interpreter.store = load, store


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
