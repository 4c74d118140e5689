"""The one way in which capture hooks into other code: observing calls of its functions.

An observer is a function or a method. It gets as many of the call's positional arguments as it has parameters, so the
observed function is free to gain more. One with the keyword-only parameter `call` gets all arguments there.
A plain observer runs before the call. A generator runs up to its `yield` before the call and goes on afterwards, with
the result; if the call raises, it is closed, as for a `finally`.
No observer can change the arguments, the result or the error.

While `Tracing.turn` is set, observers run with capture's tracing off. So does the call, if one returns `UNTRACED`.
"""

import functools
import os
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from types import GeneratorType, MethodType, ModuleType
from typing import Any
from weakref import WeakSet

from . import dynamo, private
from .failures import report

Observation = Generator[None, Any, None]
Observer = Callable[..., object]
Call = tuple[tuple[Any, ...], dict[str, Any]]  # its positional and its named arguments
UNTRACED = object()


class Tracing:
    """While capture uses `sys.settrace`, `turn` turns that on or off and says whether it was on."""

    turn: Callable[[bool], bool] | None = None


class Patches:
    """The observers that one feature needs. If one fails, all are undone and the user is told the `cost`.

    A forked child, such as a DataLoader worker, starts without them unless they are `inherited`.
    """

    def __init__(self, cost: str, *, inherited: bool = False) -> None:
        self.cost = cost
        self.failed = False
        self.is_paused = False
        self._wrappers: list[_Wrapper] = []
        if not inherited:
            _undone_by_fork.add(self)

    def __enter__(self) -> "Patches":
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()

    def __bool__(self) -> bool:
        return bool(self._wrappers)

    def observe(self, owner: Any, path: str, observer: Observer) -> None:
        """`owner` is an object, or the name of a module that the program may yet import."""
        if isinstance(owner, str):
            self.after_import(owner, lambda: self.observe(sys.modules[owner], path, observer))
        elif private.look_up(owner, path) is None:
            if not self.failed:
                private.report_missing(path, self.cost)
            self.failed = True
            self.undo()
        elif not self.failed:
            path, _, name = path.rpartition(".")
            owner = private.look_up(owner, path)
            wrapper = _wrappers.get((id(owner), name)) or _Wrapper(owner, name)
            wrapper.observers.append((self, observer, observer.__code__.co_argcount - isinstance(observer, MethodType)))
            wrapper.update()
            self._wrappers.append(wrapper)

    def after_import(self, module: str, action: Callable[[], object]) -> None:
        """Act now if the module is loaded, or else as soon as its code has run."""
        if module in sys.modules:
            try:
                action()
            except Exception as error:
                self.fail(error)
        elif not self.failed:
            _finder.wait_for([*_finder.awaited, (module, self, action)])

    def undo(self) -> None:
        _finder.wait_for([entry for entry in _finder.awaited if entry[1] is not self])
        while self._wrappers:
            wrapper = self._wrappers.pop()
            wrapper.observers = [entry for entry in wrapper.observers if entry[0] is not self]
            wrapper.update()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Calls in here are not observed, and cost next to nothing."""
        try:
            self._set_paused(True)
            yield
        finally:
            self._set_paused(False)

    def fail(self, error: Exception) -> None:
        if not self.failed:
            report(self.cost, error)
        self.failed = True
        self.undo()

    def _set_paused(self, paused: bool) -> None:
        self.is_paused = paused
        for wrapper in self._wrappers:
            wrapper.update()


class _Wrapper:
    """Stands in for one function for as long as that has observers."""

    def __init__(self, owner: Any, name: str) -> None:
        self.observers: list[tuple[Patches, Observer, int]] = []  # each with its number of parameters
        self.active = self.observers
        self._owner, self._name, self._key = owner, name, (id(owner), name)
        self._own = vars(owner).get(name)  # None if it is inherited
        self._function = _observed(getattr(owner, name), self)
        if isinstance(owner, ModuleType):
            self._function.__module__ = owner.__name__  # where pickle will look for it
        _wrappers[self._key] = self
        self.put_in()

    def update(self) -> None:
        self.active = [entry for entry in self.observers if not entry[0].is_paused]
        if not self.observers and _wrappers.get(self._key) is self:
            del _wrappers[self._key]
            self.take_out()

    def put_in(self) -> None:
        if _wrappers.get(self._key) is self:
            setattr(self._owner, self._name, self._function)

    def take_out(self) -> bool:
        if vars(self._owner).get(self._name) is not self._function:
            return False  # the job has wrapped it in turn, and must keep its wrapper
        if self._own is None:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._own)
        return True


@contextmanager
def unwrapped(owner: Any, name: str) -> Iterator[None]:
    """For code that must find the original function."""
    wrapper = _wrappers.get((id(owner), name))
    taken_out = wrapper is not None and wrapper.take_out()
    try:
        yield
    finally:
        if wrapper and taken_out:
            wrapper.put_in()


def _observed(function: Callable[..., Any], wrapper: Any) -> Any:
    @functools.wraps(function)
    def patched(*args: Any, **kwargs: Any) -> Any:
        begun: list[tuple[Patches, Observation]] = []
        if dynamo.is_tracing():
            return function(*args, **kwargs)
        turn, was_on = Tracing.turn, True
        try:
            if turn:
                was_on = turn(False)
            untraced = wrapper.active and dynamo.call_uncompiled(_begin, wrapper.active, (args, kwargs), begun)
            if turn and not untraced:
                turn(True)
            result = function(*args, **kwargs)
        except BaseException as error:
            dynamo.call_uncompiled(_end, begun, None, False)
            BaseException.with_traceback(error, error.__traceback__ and error.__traceback__.tb_next)  # less this frame
            raise
        else:
            if begun:
                if turn and not untraced:
                    turn(False)
                dynamo.call_uncompiled(_end, begun, result, True)
            return result
        finally:
            if turn:
                turn(was_on)

    return patched


def _begin(observers: list[tuple[Patches, Observer, int]], call: Call, begun: list[Any]) -> bool:
    """Whether the call is to run untraced."""
    untraced = False
    for patches, observer, count in observers:
        try:
            args = call[0][:count]
            observation = observer(*args, call=call) if observer.__code__.co_kwonlyargcount else observer(*args)
            if observation is UNTRACED:
                untraced = True
            elif isinstance(observation, GeneratorType) and next(observation, True) is None:
                begun.append((patches, observation))
        except Exception as error:
            patches.fail(error)
    return untraced


def _end(begun: list[tuple[Patches, Observation]], result: object, returned: bool) -> None:
    while begun:
        patches, observation = begun.pop()
        try:
            observation.send(result) if returned else observation.close()
        except StopIteration:
            pass
        except Exception as error:
            patches.fail(error)


class _Finder:
    """Stands first on `sys.meta_path` while a module is awaited, and observes the running of its code."""

    def __init__(self) -> None:
        self.awaited: list[tuple[str, Patches, Callable[[], object]]] = []
        self._finding: set[str] = set()

    def wait_for(self, awaited: list[tuple[str, Patches, Callable[[], object]]]) -> None:
        self.awaited = awaited
        if awaited and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        elif not awaited and self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: object = None, target: object = None) -> Any:
        return dynamo.call_uncompiled(self._find, name)  # a compiled function may import something

    def _find(self, name: str) -> Any:
        if name in self._finding or not any(entry[0] == name for entry in self.awaited):
            return None
        self._finding.add(name)  # the search comes back here
        try:
            spec = find_spec(name)
        finally:
            self._finding.remove(name)
        once = Patches(f"the import of {name} is not seen", inherited=True)

        def act_afterwards(module: Any) -> Observation:
            if module.__name__ == name:  # the modules of a zip file share their loader
                once.undo()
                yield
                due = [entry for entry in self.awaited if entry[0] == name]
                self.wait_for([entry for entry in self.awaited if entry[0] != name])
                for _, patches, action in due:
                    patches.after_import(name, action)

        if spec is not None:
            once.observe(spec.loader, "exec_module", act_afterwards)
        return spec


def _after_fork_in_child() -> None:
    for patches in list(_undone_by_fork):
        patches.undo()


_wrappers: dict[tuple[int, str], _Wrapper] = {}
_undone_by_fork: WeakSet[Patches] = WeakSet()
_finder = _Finder()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork_in_child)
Patches("torch.compile may compile capture's code", inherited=True).after_import(
    "torch", lambda: dynamo.never_compile(_observed(print, None).__code__, _Finder.find_spec.__code__)
)
