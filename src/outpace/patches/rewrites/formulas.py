"""Recognises a formula by evaluating it, so that it does not matter how its author arranged it."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import libcst as cst
import numpy as np
from scipy import special

from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit
from outpace.patches.flow import Flow, Use, only, reads
from outpace.patches.rewrites.rewrite import Edits, at
from outpace.patches.source import Expression, Source, dotted, number, walk

Values = dict[str, Any]
_Term = Callable[[Values], Any]
_MOST_STATEMENTS = 8
_MOST_LEAVES = 4
_OPERATORS: dict[type, Callable[..., Any]] = {
    cst.Add: np.add,
    cst.Subtract: np.subtract,
    cst.Multiply: np.multiply,
    cst.Divide: np.divide,
    cst.Power: np.power,
}


def _over(reduce: Callable[..., Any]) -> Callable[..., Any]:
    def call(x: Any, dim: float, keepdim: bool = False, keepdims: bool = False) -> Any:
        return reduce(x, axis=int(dim), keepdims=bool(keepdim or keepdims))

    return call


def _variance(
    x: Any,
    dim: float,
    unbiased: bool = True,
    keepdim: bool = False,
    correction: float | None = None,
) -> Any:
    return np.var(
        x,
        int(dim),
        ddof=float(unbiased) if correction is None else correction,
        keepdims=bool(keepdim),
    )


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{
        name: getattr(np, name)
        for name in ("sqrt", "square", "tanh", "exp", "log", "log1p", "add", "reciprocal")
    },
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "pow": np.power,
    "rsqrt": lambda x: x**-0.5,
    "erf": special.erf,
    "sigmoid": special.expit,
    "softplus": lambda x: np.logaddexp(0, x),
    "tensor": lambda x, device=None, dtype=None: x,
    "mean": _over(np.mean),
    "var": _variance,
    "std": lambda *args, **kwargs: np.sqrt(_variance(*args, **kwargs)),
}


@dataclass
class Formula:
    """An expression with some earlier statements inlined, which numpy can evaluate.

    A part that it cannot evaluate is a leaf, whose value the caller supplies.
    """

    flow: Flow
    absorbed: set[int]
    """The indices of the statements that may be inlined."""
    leaves: dict[str, Expression] = field(default_factory=dict)
    constants: set[float] = field(default_factory=set)
    uses: list[Use] = field(default_factory=list)
    dropped: set[int] = field(default_factory=set)
    """The indices of the statements that were inlined."""
    term: _Term = field(init=False)

    def equals(self, values: Values, expected: Any) -> bool:
        """Return whether the formula gives `expected` for these values of its leaves."""
        try:
            with np.errstate(all="ignore"):
                found = self.term({name: np.array(value) for name, value in values.items()})
        except (TypeError, ValueError, IndexError):
            return False
        return np.shape(found) == expected.shape and bool(
            np.allclose(found, expected, rtol=0, atol=2e-5)
        )

    def read(self, node: Expression, index: int) -> _Term:
        """Return a function that evaluates the node, and record its leaves and constants."""
        source = self.flow.source
        given = self.flow.value(node, index)
        operation = source.operation(node)
        pi = math.pi if source.meaning(node).endswith(".pi") else None
        named = {"True": 1.0, "False": 0.0}.get(dotted(node), pi)
        constant = number(node) if named is None else named
        if constant is not None:
            self.constants.add(constant)
            return lambda _: constant
        if given and given[1] in self.absorbed:
            self.dropped.add(given[1])
            return self.read(*given)
        if isinstance(node, cst.UnaryOperation) and isinstance(node.operator, cst.Minus):
            return self._call(np.negative, [node.expression], {}, index)
        if isinstance(node, cst.BinaryOperation) and type(node.operator) in _OPERATORS:
            return self._call(_OPERATORS[type(node.operator)], [node.left, node.right], {}, index)
        if operation.name in _FUNCTIONS and "out" not in operation.keywords:
            keywords = {
                name: value
                for name, value in operation.keywords.items()
                if name not in ("device", "dtype")
            }
            keywords = {
                "dim" if name == "axis" else name: _unwrapped(value)
                for name, value in keywords.items()
            }
            if "dtype" not in operation.keywords or operation.name == "tensor":
                return self._call(_FUNCTIONS[operation.name], operation.arguments, keywords, index)
        code = source.code(node)
        self.leaves[code] = node
        self.uses.append((node, index))
        return lambda values: values[code]

    def _call(
        self,
        function: Any,
        arguments: list[Expression],
        keywords: dict[str, Expression],
        index: int,
    ) -> _Term:
        terms = [self.read(argument, index) for argument in arguments]
        named = {name: self.read(value, index) for name, value in keywords.items()}
        return lambda values: function(
            *(t(values) for t in terms), **{n: t(values) for n, t in named.items()}
        )


def _unwrapped(node: Expression) -> Expression:
    if isinstance(node, cst.Tuple | cst.List) and len(node.elements) == 1:
        return node.elements[0].value
    return node


Recogniser = Callable[[Formula, Scene], tuple[str, list[str]] | None]
"""Returns the name of the equal function in `torch.nn.functional` and its arguments, or None."""


def replace_formulas(recognise: Recogniser, source: Source, scene: Scene) -> Edits:
    """Yield edits that replace each recognised formula with a call of the native function.

    The largest formulas are tried first, from the last statement back, since a later statement may
    take in earlier ones.
    """
    taken: set[cst.CSTNode] = set()
    flow_of = functools.cache(lambda statement: Flow(source, statement))
    computing = [
        location
        for location in scene.active
        if location in scene.line_shares or not scene.line_shares
    ]
    for statement in reversed(at(source, computing, cst.SimpleStatementLine)):
        if not (only(statement) and source.around(statement, cst.FunctionDef)):
            continue
        for node in walk(statement):
            if node in taken or not (
                isinstance(node, cst.BinaryOperation) or source.operation(node).name in _FUNCTIONS
            ):
                continue
            assert isinstance(node, Expression)
            for formula in _readings(flow_of(statement), node):
                found = recognise(formula, scene)
                if found and formula.flow.can_merge(formula.dropped, node, formula.uses):
                    dropped = [formula.flow.statements[index] for index in formula.dropped]
                    taken.update(inner for whole in (node, *dropped) for inner in walk(whole))
                    yield from _edits(source, node, dropped, *found)
                    break


def _edits(
    source: Source, node: cst.CSTNode, dropped: list[cst.CSTNode], name: str, arguments: list[str]
) -> list[Edit]:
    function, imports = source.spell(f"torch.nn.functional.{name}")
    return [
        *imports,
        *map(source.remove, dropped),
        source.replace(node, f"{function}({', '.join(arguments)})"),
    ]


def _readings(flow: Flow, node: Expression) -> Iterator[Formula]:
    """Yield the node as formulas that inline more and more of the statements that feed it."""
    feeding: set[int] = set()
    pending: list[Use] = [(node, flow.index)]
    while pending:
        inner, index = pending.pop()
        found = [given for name in reads(flow.source, inner) if (given := flow.value(name, index))]
        pending += [given for given in found if given[1] not in feeding]
        feeding.update(index for _, index in found)
    latest = sorted(feeding, reverse=True)[:_MOST_STATEMENTS]
    for count in range(len(latest) + 1):
        formula = Formula(flow, set(latest[:count]))
        formula.term = formula.read(node, flow.index)
        if 0 < len(formula.leaves) <= _MOST_LEAVES:
            yield formula
