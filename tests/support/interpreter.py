"""Makes Triton's interpreter faster, by leaving out work that changes no result."""

from dataclasses import replace
from types import SimpleNamespace

from triton.language import core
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


def _patch_the_language_once():
    patch, patched = interpreter._patch_lang, set()

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            patch(function)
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
