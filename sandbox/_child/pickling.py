"""Pickling a session's variables together, so that one that fails costs the others nothing.

It is imported only when it is needed. The host's copy of cloudpickle is on this package's path, so
it serves under any Python, whatever that has installed.
"""

from __future__ import annotations

import contextlib
import functools
import importlib
import io
import marshal
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO

from . import names

cloudpickle: Any = importlib.import_module(f"{__package__}.cloudpickle")

_CACHED = type(functools.lru_cache(print))
_OF_A_FUNCTION = """__name__ __qualname__ __module__ __doc__ __defaults__ __kwdefaults__ __dict__"""
_IN_A_CHILD = """
import importlib, io, runpy, sys
sys.path[:] = path
runpy.run_path(boot)["load_package"]()
sys.modules["_cellbus"].__path__[:] = package_path
importlib.import_module("_cellbus.pickling").load(io.BytesIO(data))
"""


class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """cloudpickle gives each function a copy of its globals. A cell's must see the live ones."""

    def __init__(self, file: Any) -> None:
        super().__init__(file, protocol=5)

    def reducer_override(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is types.FunctionType and thing.__globals__ is _namespace():
            attributes = {name: getattr(thing, name) for name in _OF_A_FUNCTION.split()}
            with contextlib.suppress(NameError):  # From Python 3.14 they are worked out late.
                attributes["__annotations__"] = thing.__annotations__
            return _function, (thing.__code__, thing.__closure__), attributes, None, None, _set_all
        if kind is types.CodeType:  # cloudpickle would drop its file's name, and so its source.
            return marshal.loads, (marshal.dumps(thing),)
        if kind is types.CellType:  # Filled afterwards, since a function can be in its own closure.
            try:
                return _cell, (), {"cell_contents": thing.cell_contents}, None, None, _set_all
            except ValueError:
                return _cell, ()
        if kind is _CACHED and thing.__module__ == "__main__":
            return _cached, (thing.__wrapped__, thing.cache_parameters())
        if kind is io.TextIOWrapper and thing not in (sys.stdout, sys.stderr):
            raise TypeError("cannot pickle a file")  # cloudpickle would make it a StringIO.
        if (polars := sys.modules.get("polars")) and kind in (polars.DataFrame, polars.Series):
            # Left to itself it joins the chunks on its threads, which a twin doesn't have.
            if kind is polars.Series and thing.n_chunks() > 1:
                return polars.concat, (thing.get_chunks(),)
            if kind is polars.DataFrame and max(thing.n_chunks("all"), default=1) > 1:
                return polars.DataFrame, (thing.get_columns(),)
        if thing is names.CallError:
            return getattr, (names, "CallError")
        return super().reducer_override(thing)


def _namespace() -> dict[str, Any]:
    return vars(sys.modules["__main__"])


def _function(code: types.CodeType, closure: Any) -> Any:
    return types.FunctionType(code, _namespace(), None, None, closure)


def _cell() -> Any:
    return types.CellType()


def _cached(function: Any, parameters: dict[str, Any]) -> Any:
    return functools.lru_cache(**parameters)(function)


def _set_all(thing: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(thing, name, value)


def dump(variables: dict[str, Any], file: Any) -> None:
    """Loading an object can run the cells' code, so what that code uses is bound first."""

    def rank(name: str) -> int:
        kinds: Any = (types.ModuleType, (str, int, float, bytes), types.FunctionType, type, object)
        return next(n for n, kind in enumerate(kinds) if issubclass(type(variables[name]), kind))

    Pickler(file).dump([_Binding(name, variables[name]) for name in sorted(variables, key=rank)])


class _Binding:
    def __init__(self, name: str, value: Any) -> None:
        self._variable = name, value

    def __reduce__(self) -> Any:
        return _bind, self._variable


def _bind(name: str, value: Any) -> str:
    _namespace()[name] = value
    return name


class Counter:
    """A file that keeps only the number of its bytes."""

    size = 0

    def write(self, data: Any) -> None:
        self.size += memoryview(data).nbytes


def measure(variables: dict[str, Any]) -> tuple[dict[str, int], dict[str, str]]:
    """Return the size of each variable that pickles by itself, and the error of each other."""
    sizes, errors = {}, {}
    for name, value in variables.items():
        try:
            Pickler(counter := Counter()).dump(value)
            sizes[name] = counter.size
        except BaseException as error:  # Rust's panics are no `Exception`.
            errors[name] = _brief(error)
    return sizes, errors


def load(file: BinaryIO) -> dict[str, str]:
    """Bind the variables that load, and return the error of each other."""
    start = file.tell()
    try:
        pickle.load(file)
        return {}
    except Exception:
        file.seek(start)
    forgiving = _Forgiving(file)
    errors = {}
    for name in forgiving.load():
        finder = Pickler(Counter())
        finder.persistent_id = forgiving.refuse_broken
        try:
            finder.dump(_namespace()[name])
        except Exception as error:
            errors[name] = str(error) if isinstance(error, _Broken) else _brief(error)
            del _namespace()[name]
    return errors


class _Broken(Exception):
    pass


class _Forgiving(pickle._Unpickler):
    """Reads on past an object that can't be made or filled, and notes it as broken.

    It can't just skip that variable, since later ones refer to what lies inside it.
    """

    stack: list[Any]

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._broken: dict[int, tuple[Any, str]] = {}
        self.dispatch = dict(self.dispatch)  # type: ignore[misc]
        for code in (pickle.NEWOBJ, pickle.NEWOBJ_EX, pickle.STACK_GLOBAL):
            self._forgive(code, lambda: self.stack.append(_Broken()))
        for code in (pickle.BUILD, pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS):
            self._forgive(code, lambda: None)
        self.dispatch[pickle.REDUCE[0]] = _Forgiving._call  # type: ignore[assignment]

    def _forgive(self, code: bytes, mend_stack: Callable[[], None]) -> None:
        plain = self.dispatch[code[0]]

        def forgiving(unpickler: Any) -> None:
            try:
                plain(unpickler)
            except Exception as error:
                mend_stack()
                self._note(self.stack[-1], error)

        self.dispatch[code[0]] = forgiving

    def _call(self) -> None:
        arguments, function = self.stack.pop(), self.stack.pop()
        try:
            self.refuse_broken(function)
            self.stack.append(function(*arguments))
        except Exception as error:
            self.stack.append(_Broken())
            self._note(self.stack[-1], error)

    def _note(self, thing: Any, error: Exception) -> None:
        why = str(error) if isinstance(error, _Broken) else _brief(error)
        self._broken.setdefault(id(thing), (thing, why))

    def refuse_broken(self, thing: Any) -> None:
        if id(thing) in self._broken:
            raise _Broken(self._broken[id(thing)][1])


def _brief(error: BaseException) -> str:
    with contextlib.suppress(Exception):
        return " ".join(f"{type(error).__name__}: {error}".split())[:100]
    return type(error).__name__


class Definitions:
    """Unpickling this in a new Python gives it the cells' functions and classes, and what they use."""

    def __reduce__(self) -> Any:
        namespace = _namespace()
        wanted = [name for name, value in namespace.items() if any(_own_code(value, set()))]
        for name in wanted:
            used = {each for code in _own_code(namespace[name], set()) for each in code.co_names}
            wanted.extend(used.intersection(namespace).difference(wanted))
        wanted += [name for name, value in namespace.items() if _is_own_class(value)]
        sizes, _ = measure({name: namespace[name] for name in wanted if name[:2] != "__"})
        dump({name: namespace[name] for name in sizes}, data := io.BytesIO())
        given = {
            "path": sys.path,
            "package_path": list(sys.modules[str(__package__)].__path__),
            "boot": os.path.join(os.path.dirname(__file__), "boot.py"),
            "data": data.getvalue(),
        }
        return exec, (_IN_A_CHILD, given)


def _is_own_class(thing: Any) -> bool:
    return isinstance(thing, type) and thing.__module__ == "__main__"


def _own_code(thing: Any, seen: set[int]) -> Iterator[types.CodeType]:
    """All the code that a cell wrote in a function or a class."""
    if id(thing) in seen:
        return
    seen.add(id(thing))
    parts: list[Any] = []
    if isinstance(thing, types.CodeType):
        yield thing
        parts = [each for each in thing.co_consts if isinstance(each, types.CodeType)]
    elif isinstance(thing, types.FunctionType) and thing.__globals__ is _namespace():
        parts = [thing.__code__, getattr(thing, "__wrapped__", None)]
    elif type(thing) in (_CACHED, staticmethod, classmethod, property):
        parts = [getattr(thing, name, None) for name in ("__wrapped__", "__func__", "fget")]
    elif _is_own_class(thing):
        parts = list(vars(thing).values())
    for part in parts:
        yield from _own_code(part, seen)
