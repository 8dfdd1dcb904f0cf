"""A plugin's definition. It holds no running state, so any number of kernels can load it."""

import contextlib
import copy
import inspect
import re
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, Self, TypeVar, get_args

import attrs
from pydantic import BaseModel, PydanticUserError

from cellbus.bus import Effect, Event, PluginError, Replay, Request, with_values

F = TypeVar("F", bound=Callable[..., Any])
AsyncF = TypeVar("AsyncF", bound=Callable[..., Awaitable[Any]])


@attrs.frozen
class Hook:
    """A plugin's function, and how to call it."""

    name: str  # "plugin.function"
    function: Callable[..., Any]
    context_parameter: str | None

    def __call__(self, ctx: object, *arguments: object) -> Any:
        if self.context_parameter is None:
            return self.function(*arguments)
        return self.function(*arguments, **{self.context_parameter: ctx})


@attrs.frozen
class Handler:
    hook: Hook
    effect: Effect
    replay: Replay
    about: Mapping[str, Any]
    preview: Callable[[Any], Any] | None
    max_threads: int


@attrs.frozen
class Guard:
    hook: Hook
    request_type: type[Request[Any]]
    target: str | None


@attrs.frozen
class Subscriber:
    hook: Hook
    types: tuple[type[Event], ...]
    capacity: int
    stall_s: float


Address = tuple[type[Request[Any]], str | None]


@attrs.define
class Definition:
    """All that has been registered with a plugin."""

    start_timeout_s: float
    handlers: dict[Address, Handler] = attrs.field(factory=dict, converter=dict)
    guards: list[Guard] = attrs.field(factory=list, converter=list)
    subscribers: list[Subscriber] = attrs.field(factory=list, converter=list)
    lifespan: Hook | None = None


class Plugin:
    """A named set of subscribers, handlers and guards, with an optional lifespan.

    `needs` names the plugins that must be loaded before it and outlive it. `settings` is a
    pydantic model, or its class; functions find it at `ctx.settings`. Each function may take a
    `Context` as its last parameter. A kernel takes the functions that are there when it loads it.
    """

    def __init__(
        self,
        name: str,
        *,
        needs: Iterable[str] = (),
        settings: BaseModel | type[BaseModel] | None = None,
        start_timeout_s: float = 30,
    ) -> None:
        if not isinstance(name, str) or not re.fullmatch(r"[\w.-]+", name):
            allowed = "letters, digits, '_', '.' or '-'"
            raise PluginError(f"A plugin's name has {allowed}: not {name!r}.")
        self.name = name
        self.needs = (needs,) if isinstance(needs, str) else tuple(needs)
        self.settings = settings
        self._definition = Definition(start_timeout_s)

    def __repr__(self) -> str:
        return f"<Plugin {self.name!r}>"

    def configure(self, /, **values: Any) -> Self:
        """Return a copy with these settings, validated, over the ones that it has."""
        clone = copy.copy(self)
        clone._definition = attrs.evolve(self._definition)  # Its converters copy what it holds.
        clone.settings = with_values(self.settings, values, self.name)
        return clone

    def subscribe(
        self, *types: type[Event], capacity: int = 1024, stall_s: float = 1.0
    ) -> Callable[[AsyncF], AsyncF]:
        """Hear events of these types and their subclasses, in order, in a task of its own.

        Once `capacity` events are waiting, publishers wait too, for at most `stall_s`. After that
        the subscriber misses events, and `EventsMissed` says how many.
        """
        self._check_types("subscribe", types, Event)
        if capacity < 1 or not stall_s >= 0:
            raise PluginError(f"{self.name}: capacity must be positive, and stall_s not negative.")

        def register(function: AsyncF) -> AsyncF:
            subscriber = Subscriber(self._hook(function), types, capacity, stall_s)
            self._definition.subscribers.append(subscriber)
            return function

        return register

    def handle(
        self,
        request_type: type[Request[Any]],
        *,
        target: str | None = None,
        effect: Effect = "write",
        replay: Replay = "recorded",
        about: Mapping[str, Any] | None = None,
        preview: Callable[[Any], Any] | None = None,
        max_threads: int = 32,
    ) -> Callable[[AsyncF], AsyncF]:
        """Answer requests of exactly this type, in the caller's task.

        Without a `target` it answers all that have no handler of their own. `about` is plain data
        for `ListHandlers`. `preview` turns a request into the form that guards see, if the handler
        would read it differently than they do. `max_threads` bounds `ctx.run_in_thread`.
        """
        self._check_types("handle", (request_type,), Request)

        def register(function: AsyncF) -> AsyncF:
            hook = self._hook(function)
            if effect not in get_args(Effect) or replay not in get_args(Replay):
                raise PluginError(
                    f"{hook.name}: effect is one of {get_args(Effect)} and replay one of "
                    f"{get_args(Replay)}, not {effect!r} and {replay!r}."
                )
            _check_address(hook, request_type, target)
            if (other := self._definition.handlers.get((request_type, target))) is not None:
                raise clash((request_type, target), other.hook, hook)
            details = {} if about is None else about
            handler = Handler(hook, effect, replay, details, preview, max_threads)
            self._definition.handlers[request_type, target] = handler
            return function

        return register

    def guard(
        self, request_type: type[Request[Any]], *, target: str | None = None
    ) -> Callable[[AsyncF], AsyncF]:
        """See requests of this type and its subclasses before their handler does.

        Raise `Denied` to refuse. Any other failure refuses too, and so does returning False.
        """
        self._check_types("guard", (request_type,), Request)

        def register(function: AsyncF) -> AsyncF:
            hook = self._hook(function)
            if target is not None:
                _check_address(hook, request_type, target)
            self._definition.guards.append(Guard(hook, request_type, target))
            return function

        return register

    def lifespan(self, function: F) -> F:
        """Set up before a single `yield`, and clean up after it, in a task of the plugin's own.

        What it yields becomes `ctx.state`. An async context manager function serves as well.
        """
        if not inspect.isasyncgenfunction(inspect.unwrap(function)):
            raise PluginError(f"{self._label(function)} must be `async def`, and yield once.")
        if self._definition.lifespan is not None:
            raise PluginError(
                f"{self._definition.lifespan.name} and {self._label(function)} are both lifespans."
            )
        bare = inspect.isasyncgenfunction(function)
        manager = contextlib.asynccontextmanager(function) if bare else function
        parameter = self._context_parameter(function, 0)
        self._definition.lifespan = Hook(self._label(function), manager, parameter)
        return function

    def _label(self, function: object) -> str:
        return f"{self.name}.{getattr(function, '__name__', type(function).__name__)}"

    def _hook(self, function: Callable[..., Any]) -> Hook:
        if not any(map(inspect.iscoroutinefunction, (function, type(function).__call__))):
            raise PluginError(f"{self._label(function)} must be `async def`.")
        return Hook(self._label(function), function, self._context_parameter(function, 1))

    def _context_parameter(self, function: Callable[..., Any], messages: int) -> str | None:
        signature = inspect.signature(function)
        rest = list(signature.parameters.values())[messages:]
        name = next((each.name for each in rest if is_context(each)), None)
        try:
            signature.bind(*[None] * messages, **({name: None} if name else {}))
        except TypeError:
            wanted = "the message, and optionally" if messages else "nothing, or"
            raise PluginError(
                f"{self._label(function)}{signature} must take {wanted} `ctx: Context`."
            ) from None
        return name

    def _check_types(self, verb: str, types: tuple[object, ...], base: type) -> None:
        if not types or not all(isinstance(cls, type) and issubclass(cls, base) for cls in types):
            raise PluginError(
                f"Write @{self.name}.{verb}(Some{base.__name__}), with a subclass of "
                f"cellbus.{base.__name__}: got {', '.join(map(repr, types)) or 'nothing'}."
            )


def is_context(parameter: inspect.Parameter) -> bool:
    """Whether a parameter asks for the `Context`: by its annotation, or lacking one, as `ctx`."""
    annotation = parameter.annotation
    if annotation is parameter.empty:
        return parameter.name in ("ctx", "context")
    if isinstance(annotation, str):
        # It can't be looked up, since the module may have imported it only for type checkers.
        names_it = re.fullmatch(r"([\w.]+\.)?Context", annotation.strip("'\""))
        return bool(names_it) or parameter.name == "ctx"
    return getattr(annotation, "__is_cellbus_context__", False) is True


def _check_address(hook: Hook, request_type: type[Request[Any]], target: str | None) -> None:
    name = request_type.__name__
    if request_type is Request:
        raise PluginError(f"{hook.name}: name a subclass of Request.")
    if target is not None and request_type.__traits__.target is None:
        raise PluginError(
            f"{hook.name} names a target, but {name} has none. "
            f"Say which field it is: class {name}(Request[...], target='FIELD')."
        )
    try:
        _ = request_type.__traits__.reply
    except PydanticUserError:
        raise PluginError(f"{hook.name}: pydantic can't validate the reply of {name}.") from None


def clash(address: Address, first: Hook, second: Hook) -> PluginError:
    request_type, target = address
    what = request_type.__name__ + ("" if target is None else f" for {target!r}")
    return PluginError(f"{first.name} and {second.name} both handle {what}. Only one can.")
