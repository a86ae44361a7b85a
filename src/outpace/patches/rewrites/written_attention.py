"""Finds hand-written attention: a product, a scale, a mask, a softmax, dropout and a product."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

import libcst as cst

from outpace.diagnose.profile import Scene
from outpace.patches.flow import Flow, Use, assignment, only
from outpace.patches.rewrites.rewrite import at
from outpace.patches.source import Expression, Source, dotted, number

_CASTS = {"float", "to", "type_as", "type", "contiguous"}
_MINUS_INFINITY = re.compile(
    r"""-(float\(['"]inf['"]\)|(torch|math|np)\.inf)|float\(['"]-inf['"]\)""", re.IGNORECASE
)
_LOWEST = re.compile(r"torch\.finfo\(.*\)\.min|-torch\.finfo\(.*\)\.max")
_SCORES = re.compile(r"(\.\.\.|\w*)(\w)(\w),\1(\w)\3->\1\2\4")
_MIXING = re.compile(r"(\.\.\.|\w*)(\w)(\w),\1\3(\w)->\1\2\4")


@dataclass
class Mask:
    """A mask on the scores: either a boolean one (`blocked`), or one that is added to them."""

    blocked: Use | None = None
    inverted: bool = False
    """Whether `blocked` is instead true where attention is allowed."""
    added: Use | None = None
    finite: bool = False
    """Whether blocked scores become a large negative number, and not minus infinity.

    A row that is all blocked then attends evenly, where SDPA gives zeros.
    """
    condition: Use | None = None
    """The test of the `if` under which the mask is applied, if there is one."""


@dataclass
class Attention:
    """The parts of one hand-written attention, whose last product is `node`."""

    flow: Flow
    node: Expression
    value: Expression
    query: Use = field(init=False)
    key: Use = field(init=False)
    factors: list[tuple[Use, bool]] = field(default_factory=list)
    """The factors that scale the scores, each with whether it divides them."""
    mask: Mask | None = None
    bias: Use | None = None
    """What is added to the scores beside a boolean mask."""
    dropout: str | None = None
    dropped: set[int] = field(default_factory=set)
    uses: list[Use] = field(default_factory=list)
    """The other expressions that the new call reads."""

    def read(self, weights: Expression) -> bool:
        """Fill in the parts from the last product back to the first, and return whether all fit."""
        step: Use | None = (weights, self.flow.index)
        while step and (softmax := self._under_softmax(*step)) is None:
            step = (
                self._under_optional_dropout(*step)
                or self._earlier(*step)
                or self._under_dropout(*step)
            )
        step = softmax if step else None
        while step and not self._is_the_product(*step):
            step = self._earlier(*step) or self._under_mask(*step) or self._under_factor(*step)
        return step is not None

    def _earlier(self, node: Expression, index: int) -> Use | None:
        """Step back through a cast, or through the statement that last changed a name."""
        operation = self.flow.source.operation(node)
        if operation.name in _CASTS:
            return operation.arguments[0], index
        found = self.flow.definition(node.value, index) if isinstance(node, cst.Name) else None
        if found is None:
            return None
        self.dropped.add(found)
        statement = self.flow.statements[found]
        if not isinstance(statement, cst.If):
            return self._given(statement, node, found)
        body = (
            statement.body.body
            if isinstance(statement.body, cst.IndentedBlock)
            else [statement.body]
        )
        before = self.mask
        step = (
            self._given(body[0], node, found) if len(body) == 1 and not statement.orelse else None
        )
        step = step and (step if self.mask is not before else self._under_mask(*step))
        if not step or self.mask is None or self.mask is before or dotted(step[0]) != dotted(node):
            return None
        self.mask.condition = statement.test, found
        return step

    def _given(self, statement: cst.CSTNode, name: Expression, index: int) -> Use | None:
        small = only(statement)
        if (plain := assignment(statement)) and plain[0] == dotted(name):
            return plain[1], index
        if (
            isinstance(small, cst.Expr)
            and self.flow.source.operation(small.value).name == "masked_fill_"
        ):
            return self._under_mask(small.value, index)
        if isinstance(small, cst.AugAssign) and isinstance(
            small.operator, cst.MultiplyAssign | cst.DivideAssign
        ):
            self.factors.append(
                ((small.value, index), isinstance(small.operator, cst.DivideAssign))
            )
            return name, index
        if isinstance(small, cst.AugAssign) and isinstance(small.operator, cst.AddAssign):
            return self._masked(Mask(added=(small.value, index)), name, index)
        return None

    def _module(self, node: Expression, kind: str) -> tuple[cst.Call, Expression] | None:
        """Return the constructor call and `x` of `self.name(x)`, for a module of this kind."""
        if isinstance(node, cst.Call) and len(node.args) == 1:
            made = self.flow.source.attribute_values(node.func)
            if (
                len(made) == 1
                and isinstance(made[0], cst.Call)
                and self.flow.source.operation(made[0]).name == kind
            ):
                return made[0], node.args[0].value
        return None

    def _under_optional_dropout(self, node: Expression, index: int) -> Use | None:
        """Step back through `if dropout is not None: weights = dropout(weights)`."""
        found = self.flow.definition(node.value, index) if isinstance(node, cst.Name) else None
        if found is None or self.dropout:
            return None
        name = dotted(node)
        text = " ".join(self.flow.source.code(self.flow.statements[found]).split())
        written = re.fullmatch(
            rf"if (([\w.]*drop\w*)(?: is not None)?): {name} = \2\({name}\)", text
        )
        if not written:
            return None
        self.dropped.add(found)
        self.dropout = f"{written[2]}.p if {written[1]} and {written[2]}.training else 0.0"
        return node, found

    def _under_dropout(self, node: Expression, index: int) -> Use | None:
        source = self.flow.source
        operation = source.operation(node)
        if self.dropout:
            return None
        if (module := self._module(node, "Dropout")) and isinstance(node, cst.Call):
            self.dropout = f"{source.code(node.func)}.p if self.training else 0.0"
            return module[1], index
        rate = operation.get(1, "p")
        training = operation.get(2, "training", "train")
        if operation.name == "dropout" and rate:
            self.dropout = source.code(rate) + (
                f" if {source.code(training)} else 0.0" if training else ""
            )
            self.uses += [(given, index) for given in (rate, training) if given]
            return operation.arguments[0], index
        return None

    def _under_softmax(self, node: Expression, index: int) -> Use | None:
        source = self.flow.source
        if module := self._module(node, "Softmax"):
            last = number(source.operation(module[0]).get(0, "dim")) == -1
            return (module[1], index) if last else None
        operation = source.operation(node)
        last = operation.name == "softmax" and number(operation.get(1, "dim")) in (-1, 3)
        return (operation.arguments[0], index) if last else None

    def _under_mask(self, node: Expression, index: int) -> Use | None:
        source = self.flow.source
        operation = source.operation(node)
        blocked = operation.get(1, "mask")
        fill = operation.get(2, "value")
        if operation.name in ("masked_fill", "masked_fill_") and blocked and fill:
            code = source.code(fill)
            size = number(fill)
            finite = bool(_LOWEST.fullmatch(code)) or (size is not None and size <= -1e9)
            if finite or _MINUS_INFINITY.fullmatch(code):
                return self._masked(
                    Mask(blocked=(blocked, index), finite=finite), operation.arguments[0], index
                )
        if operation.name == "where" and len(operation.arguments) == 3:
            test, *sides = operation.arguments
            for side, other in (sides, sides[::-1]):
                if _MINUS_INFINITY.fullmatch(source.code(side)):
                    return self._masked(
                        Mask(blocked=(test, index), inverted=side is sides[1]), other, index
                    )
        if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.Add):
            return self._masked(Mask(added=(node.right, index)), node.left, index)
        return None

    def _masked(self, mask: Mask, scores: Expression, index: int) -> Use | None:
        """Record the mask and return the scores under it.

        Return None for a second mask other than a bias beside a boolean one, or for an added one
        that is scaled afterwards.
        """
        if mask.added and self.factors:
            return None
        if self.mask:
            biases = [each for each in (self.mask, mask) if each.added and not each.condition]
            booleans = [each for each in (self.mask, mask) if each.blocked]
            if self.bias or not (biases and booleans):
                return None
            self.bias = biases[0].added
            mask = booleans[0]
        self.mask = mask
        return scores, index

    def _under_factor(self, node: Expression, index: int) -> Use | None:
        if not (
            isinstance(node, cst.BinaryOperation)
            and isinstance(node.operator, cst.Multiply | cst.Divide)
        ):
            return None
        divides = isinstance(node.operator, cst.Divide)
        swapped = not divides and _operands(self.flow.source, node.right, _SCORES) is not None
        self.factors.append(((node.left if swapped else node.right, index), divides))
        return node.right if swapped else node.left, index

    def _is_the_product(self, node: Expression, index: int) -> bool:
        source = self.flow.source
        operands = _operands(source, node, _SCORES)
        key = operands and (
            operands[1]
            if source.operation(node).name == "einsum"
            else _transposed(source, operands[1])
        )
        if operands and key:
            self.query = (operands[0], index)
            self.key = (key, index)
        return bool(key)


def _operands(
    source: Source, node: cst.CSTNode, equation: re.Pattern[str]
) -> tuple[Expression, Expression] | None:
    operation = source.operation(node)
    if isinstance(node, cst.BinaryOperation) and isinstance(node.operator, cst.MatrixMultiply):
        return node.left, node.right
    if operation.name in ("matmul", "bmm") and len(operation.arguments) == 2:
        return operation.arguments[0], operation.arguments[1]
    if operation.name == "einsum" and len(operation.arguments) == 3:
        written, first, second = operation.arguments
        if equation.fullmatch(source.code(written)[1:-1].replace(" ", "")):
            return first, second
    return None


def _transposed(source: Source, node: Expression) -> Expression | None:
    """Return `k` if the node is `k` with its last two dimensions swapped, or else None."""
    if isinstance(node, cst.Attribute) and node.attr.value == "mT":
        return node.value
    operation = source.operation(node)
    order = [number(argument) for argument in operation.arguments[1:]]
    swaps = operation.name in ("transpose", "swapaxes") and set(order) in ({-1, -2}, {2, 3}, {1, 2})
    permutes = operation.name == "permute" and order in ([0, 1, 3, 2], [0, 2, 1])
    # With four dimensions, swapping 1 and 2 moves the heads, and only `bmm` proves that there are
    # three.
    three = source.operation(source.parent(source.parent(node))).name == "bmm"
    if permutes or (swaps and (set(order) != {1, 2} or three)):
        return operation.arguments[0]
    return None


def find(source: Source, scene: Scene) -> Iterator[Attention]:
    """Yield each hand-written attention on the lines that ran."""
    for node in [
        *at(source, scene.active, cst.BinaryOperation),
        *at(source, scene.active, cst.Call),
    ]:
        if (operands := _operands(source, node, _MIXING)) and source.around(node, cst.FunctionDef):
            attention = Attention(Flow(source, node), node, operands[1])
            if attention.read(operands[0]):
                yield attention
