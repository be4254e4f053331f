"""Finds the arguments of a pipeline whose `__call__` passes `**kwargs` on to its base class's."""

import dis
import inspect
from collections.abc import Callable
from functools import lru_cache
from typing import Any

_Call = Callable[..., Any]


def calls_of(pipeline_class: type) -> list[_Call]:
    """Returns the class's `__call__`, and each one that the one before passes its keywords to."""
    calls = []
    for base in pipeline_class.__mro__:
        if "__call__" in vars(base):
            calls.append(vars(base)["__call__"])
            if not _passes_keywords_on(calls[-1]):
                break
    return calls


@lru_cache(256)
def whole_call(pipeline_class: type) -> _Call:
    """Returns a function whose signature names every argument that the class's call reads."""
    calls = calls_of(pipeline_class)
    if len(calls) < 2:
        return pipeline_class.__call__
    parameters: dict[str, inspect.Parameter] = {}
    for call in calls:
        for name, parameter in inspect.signature(call).parameters.items():
            if parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                parameters.setdefault(name, parameter.replace(kind=parameter.KEYWORD_ONLY))

    def whole() -> None:
        """Is only ever inspected."""

    signature = inspect.Signature(list(parameters.values()))
    vars(whole).update(__signature__=signature, __wrapped__=calls[-1])
    return whole


def _passes_keywords_on(call: _Call) -> bool:
    """Many pipelines take `**kwargs` only to ignore them. A notebook's class has no source text."""
    code = getattr(inspect.unwrap(call), "__code__", None)
    if code is None or "__call__" not in code.co_names:
        return False
    keywords = inspect.getargs(code).varkw
    return any(keywords in step.argrepr.split(", ") for step in dis.get_instructions(code))
