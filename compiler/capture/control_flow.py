"""How the operands of torch's branches and loops reach their bodies, in the layouts that those were traced with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.capture.builder import Builder, storage_of
from tilewright.capture.captured import Body, Captured
from tilewright.capture.errors import require
from tilewright.capture.values import Layout, Value
from tilewright.ir.expr import Tensor
from tilewright.ir.index import Idx
from tilewright.runtime import control_flow


class Operands(NamedTuple):
    """An op's arguments, by role. A body takes the carried values, a slice of each sliced tensor, and the shared."""

    test: Any = None
    bodies: Sequence[Any] = ()
    carried: Sequence[Any] = ()
    sliced: Sequence[Any] = ()
    shared: Sequence[Any] = ()


@dataclass(frozen=True)
class Form:
    """One kind of branch or loop."""

    run: Callable[..., Any] | None
    roles: str  # of its arguments, in order
    starts_from_slices: bool = False  # its first state is the first slices, and it returns every state

    def operands(self, arguments: Any) -> Operands:
        require(len(arguments) == len(self.roles.split()), "a body that writes to its operands")
        pairs = list(zip(self.roles.split(), arguments, strict=True))
        others = {role: x for role, x in pairs if role != "body"}
        return Operands(bodies=[x for role, x in pairs if role == "body"], **others)

    def arguments(self, given: Operands) -> list[Any]:
        bodies = iter(given.bodies)
        return [next(bodies) if role == "body" else getattr(given, role) for role in self.roles.split()]

    def state_count(self, given: Operands) -> int:
        return len(given.sliced if self.starts_from_slices else given.carried)

    def carried_by_each(self, given: Operands) -> list[int]:
        """For each body, how many of its results are given to it again as they are. A scan copies its own."""
        return [0] * (len(given.bodies) - 1) + [0 if given.sliced else len(given.carried)]


FORMS = {
    "cond": Form(control_flow.cond, "test body body shared"),
    "while_loop": Form(control_flow.while_loop, "body body carried shared"),
    "while_loop_stack_output": Form(control_flow.while_loop_stacked, "body body carried shared"),
    "scan": Form(control_flow.scan, "body carried sliced shared"),
    "map_impl": Form(control_flow.scan, "body sliced shared"),
    "associative_scan": Form(None, "body sliced shared", starts_from_slices=True),
}


def own_results(b: Builder, results: Sequence[Any], inputs: Sequence[Any], carried: int) -> list[Any]:
    """A body's results, each a whole tensor that is no input. The carried ones are laid out as their inputs are."""

    def own(place: int, x: Any) -> Any:
        if not isinstance(x, Value):
            require(
                place >= carried or not isinstance(inputs[place], Tensor), "a state that changes its kind"
            )
            return x
        like = inputs[place] if place < carried else None
        fits = not isinstance(like, Tensor) or _has_strides(x, like.strides)
        if fits and x.seen is x.tensor and x.is_whole and x.tensor not in inputs:
            return x
        return b.copy(Layout(x.dtype, x.shape, like.strides) if isinstance(like, Tensor) else "result", x)

    return [own(place, x) for place, x in enumerate(results)]


def call_of(b: Builder, form: Form, bodies: Sequence[Captured], given: Operands) -> tuple[Any, list[Any]]:
    """The function and the arguments that run a branch, or a loop of unknown length."""
    inputs, *others = (x.arguments for x in bodies)
    require(all(list(map(_layout, x)) == list(map(_layout, inputs)) for x in others), "bodies that disagree")
    require(not any(x.program.updates for x in bodies), "a body that writes to its operands")
    count = len(given.carried)
    carried, shared = conformed(b, given.carried, inputs[:count]), conformed(b, given.shared, inputs[count:])
    own = [Body(x.program, x.constants, x.device, sources_of(shared, count)) for x in bodies]
    return form.run, form.arguments(given._replace(bodies=own, carried=carried, shared=shared))


def conformed(b: Builder, operands: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
    """The operands, with a copy of each whose strides are not those that a body was traced with."""

    def conform(x: Any, wanted: Any) -> Any:
        if not isinstance(wanted, Tensor):
            return x
        require(isinstance(x, Value), "an operand that only torch can read")
        return x if _has_strides(x, wanted.strides) else b.copy(Layout(x.dtype, x.shape, wanted.strides), x)

    return [conform(*pair) for pair in zip(operands, inputs, strict=True)]


def sources_of(shared: Sequence[Any], first: int) -> dict[int, str]:
    """The name of the tensor that each shared operand lies in, by its position among a body's inputs."""
    return {place: storage_of(x).name for place, x in enumerate(shared, first) if isinstance(x, Value)}


def _layout(declared: Any) -> Any:
    """The sizes and the strides that matter, of an input that is a tensor."""
    if isinstance(declared, Tensor):
        return [pair for pair in zip(declared.shape, declared.strides, strict=True) if pair[0] != 1]
    return None


def _has_strides(x: Value, strides: Sequence[Idx]) -> bool:
    assert x.seen is not None
    return all(
        n == 1 or own == wanted for n, own, wanted in zip(x.shape, x.seen.strides, strides, strict=True)
    )
