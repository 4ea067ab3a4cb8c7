"""Compiling a chat template in transformers' sandbox, with short cuts for what is plainly safe.

A template reads every turn of a conversation for every request, and Jinja's checks of each
attribute and call take most of that time.
"""

from types import BuiltinMethodType
from typing import Any

from jinja2 import Template
from jinja2.runtime import Context, LoopContext
from jinja2.sandbox import SandboxedEnvironment

_DICT_ATTRIBUTES = frozenset(dir(dict))
_MISSING = object()


class _OwnList(list[Any]):
    """A template may change this copy of a list that it put into a namespace, as Kimi's does."""


def compile_template(source: str) -> Template | None:
    """Return the template, or None if this release of transformers does not lend its sandbox."""
    from transformers.utils import chat_template_utils

    if not (compile_theirs := getattr(chat_template_utils, "_compile_jinja_template", None)):
        return None
    theirs: SandboxedEnvironment = compile_theirs("").environment
    their_namespace: Any = theirs.globals["namespace"]
    # Whether the sandbox allows an attribute depends only on its name and its owner's type.
    plain_types = {str, dict, list, LoopContext, type(their_namespace())}
    allowed: set[tuple[type, str]] = set()

    def get_attribute(owner: Any, name: str) -> Any:
        kind = type(owner)
        if kind is dict and name not in _DICT_ATTRIBUTES:
            return owner[name] if name in owner else theirs.undefined(obj=owner, name=name)
        if (kind, name) in allowed and (value := getattr(owner, name, _MISSING)) is not _MISSING:
            return value
        if kind is _OwnList and name in ("append", "pop"):
            return getattr(owner, name)
        is_plain = kind in plain_types and not name.startswith("format")  # which must be wrapped
        if is_plain and theirs.is_safe_attribute(owner, name, None):
            allowed.add((kind, name))
        return theirs.getattr(owner, name)

    def call(context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if type(function) is BuiltinMethodType and type(function.__self__) in (str, dict):
            kwargs.pop("_loop_vars", None)
            kwargs.pop("_block_vars", None)
            return function(*args, **kwargs)
        return theirs.call(context, function, *args, **kwargs)

    def namespace(*args: Any, **fields: Any) -> Any:
        lists = {name: _OwnList(value) for name, value in fields.items() if type(value) is list}
        return their_namespace(*args, **fields | lists)

    ours = theirs.overlay()
    vars(ours).update(getattr=get_attribute, call=call)
    return ours.from_string(source, {"namespace": namespace})
