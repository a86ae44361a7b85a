"""Turns a loop whose iterations are independent into one call of `torch.vmap`."""

import ast
from dataclasses import dataclass, field

from outpace.patches import syntax
from outpace.patches.syntax import atom, code, expression
from outpace.patches.tested import sinks

STACKED_WEIGHTS = '''
def stacked_weights(modules):
    """The parameters and buffers of like modules, with the modules as their first dimension."""
    states = [{**dict(each.named_parameters()), **dict(each.named_buffers())} for each in modules]
    return {name: torch.stack([state[name] for state in states]) for name in states[0]}
'''


class NotBatchable(Exception):
    pass


@dataclass
class Header:
    """What a loop runs over."""

    items: dict[str, ast.expr] = field(default_factory=dict)
    """Each variable that takes the items of a sequence."""
    index: str = ""
    """A variable that counts from 0 to `count`."""
    count: str = ""
    listed: dict[str, str] = field(default_factory=dict)
    """Each other variable that is an index, and the tensor of its values."""
    stacked: dict[str, str] = field(default_factory=dict)
    """Each list that `setup` stacks, and the name of the tensor."""
    setup: list[ast.stmt] = field(default_factory=list)

    @property
    def variables(self) -> set[str]:
        return {*self.items, *self.listed, self.index} - {""}


class Vmapper:
    def __init__(self, names: syntax.Names, stacks_lists: bool) -> None:
        """With `stacks_lists`, sequences are taken to be lists of tensors, and are stacked."""
        self._names = names
        self._stacks_lists = stacks_lists

    def loop(self, loop: ast.For, nested: bool, outer: set[str]) -> list[ast.stmt]:
        """Return statements that replace the loop and, if `nested`, the loops inside it.

        `outer` are the names that an enclosing `vmap` batches. Raise NotBatchable if it cannot be.
        """
        header, body = self._header(loop)
        batched = outer | header.variables | syntax.assigned(body)
        if nested:
            body = [new for old in body for new in self._inner(old, batched)]
        if loop.orelse or (split := sinks.split(body, header.variables, batched)) is None:
            raise NotBatchable
        body, found = split
        counters = [
            s
            for s in found
            if s.is_in_place
            and isinstance(s.value, ast.Constant)
            and isinstance(s.target, ast.Name)
        ]
        if header.count and len(counters) < len(found):
            found = [sink for sink in found if sink not in counters]
        else:
            counters = []
        function = self._names.new(f"for_one_{header.index or min(header.variables)}")
        returned = ast.Return(sinks.together([sink.value for sink in found]))
        parameters, body, call = self._mapped(header, [*body, returned], function)
        definition = syntax.function(function, parameters, body)
        values = [call]
        if len(found) > 1:
            values = [self._names.new(f"{syntax.noun(sink.target)}_parts") for sink in found]
        lines = [f"{', '.join(values)} = {call}"] if len(found) > 1 else []
        lines += [_written(sink, value, header) for sink, value in zip(found, values, strict=True)]
        lines += [
            f"{code(c.target)} {c.kind}= {code(c.value)} * {atom(expression(header.count))}"
            for c in counters
        ]
        return [*header.setup, definition, *syntax.statements("\n".join(lines))]

    def _inner(self, statement: ast.stmt, batched: set[str]) -> list[ast.stmt]:
        if isinstance(statement, ast.For):
            return self.loop(statement, True, batched)
        return [syntax.rewritten(statement, self._if_possible)]

    def _if_possible(self, node: ast.expr) -> ast.expr | None:
        try:
            return self.comprehension(node)
        except NotBatchable:
            return None

    def comprehension(self, node: ast.expr) -> ast.expr | None:
        """Return an expression that replaces a comprehension, or its stack or sum."""
        consumer = code(node.func) if isinstance(node, ast.Call) and node.args else ""
        inner = (
            node.args[0]
            if isinstance(node, ast.Call) and consumer in ("sum", "torch.stack")
            else node
        )
        if not isinstance(inner, ast.ListComp | ast.GeneratorExp):
            return None
        first, *others = inner.generators
        if others or first.ifs:
            raise NotBatchable
        header, _ = self._header(ast.For(first.target, first.iter, [], []))
        parameters, (result,), call = self._mapped(header, [ast.Expr(inner.elt)], "FUNCTION")
        if header.setup:
            raise NotBatchable
        call = call.replace("FUNCTION", f"lambda {', '.join(parameters)}: {code(result)}", 1)
        if inner is node or not isinstance(node, ast.Call):
            return expression(f"list({call})")
        rest = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
        if consumer == "sum":
            return expression(" + ".join([f"{call}.sum(0)", *map(atom, rest)]))
        return expression(f"{call}.movedim(0, {code(rest[0])})" if rest else call)

    def _header(self, loop: ast.For) -> tuple[Header, list[ast.stmt]]:
        target = loop.target
        called = code(loop.iter.func) if isinstance(loop.iter, ast.Call) else ""
        arguments = loop.iter.args if isinstance(loop.iter, ast.Call) else []
        if called.rpartition(".")[2] == "tqdm":  # its bar would be lost
            raise NotBatchable
        if called == "range" and len(arguments) == 2 and code(arguments[0]) == "0":
            arguments = arguments[1:]
        inner = loop.body[0] if len(loop.body) == 1 else None
        is_ragged = isinstance(inner, ast.For) and syntax.names(target) & syntax.names(inner.iter)
        if called == "range" and isinstance(inner, ast.For) and is_ragged:
            both = [code(target), code(inner.target)]
            pairs = f"for {both[0]} in {code(loop.iter)} for {both[1]} in {code(inner.iter)}"
            return self._listed(both, f"[({', '.join(both)}) {pairs}]"), inner.body
        if called == "range" and len(arguments) == 1:
            return Header(index=code(target), count=code(arguments[0])), loop.body
        if called == "range":
            values = f"torch.arange({', '.join(map(code, arguments))})"
            return Header(listed={code(target): values}), loop.body
        if called == "enumerate" and isinstance(target, ast.Tuple) and len(arguments) == 1:
            header, _ = self._header(ast.For(target.elts[1], arguments[0], [], []))
            if not header.items:
                raise NotBatchable
            header.index = code(target.elts[0])
            header.count = f"len({code(next(iter(header.items.values())))})"
            return header, loop.body
        parts = target.elts if isinstance(target, ast.Tuple) else [target]
        if not all(isinstance(part, ast.Name) for part in parts):
            raise NotBatchable
        if called == "zip" and len(parts) == len(arguments):
            return Header(items=dict(zip(map(code, parts), arguments, strict=True))), loop.body
        if len(parts) > 1:
            return self._listed(list(map(code, parts)), f"list({code(loop.iter)})"), loop.body
        return Header(items={code(target): loop.iter}), loop.body

    def _listed(self, variables: list[str], rows: str) -> Header:
        listed = {name: self._names.new(f"all_{name}") for name in variables}
        table = f"torch.tensor({rows}).view(-1, {len(variables)}).long()"
        setup = f"{', '.join(listed.values())} = {table}.unbind(1)"
        return Header(listed=listed, setup=syntax.statements(setup))

    def _mapped(
        self, header: Header, body: list[ast.stmt], function: str
    ) -> tuple[list[str], list[ast.stmt], str]:
        """Return the parameters and the body of one iteration's function, and the call for all."""
        varying = header.variables | syntax.assigned(body)
        mapped: dict[str, tuple[str, int]] = {}
        by_code: dict[str, str] = {}

        def parameter(key: str, wanted: str, argument: str, dimension: int) -> ast.expr:
            if key not in by_code:
                by_code[key] = self._names.new(wanted)
                mapped[by_code[key]] = argument, dimension
            return expression(by_code[key])

        def change(node: ast.expr) -> ast.expr | None:
            if isinstance(node, ast.Call) and (modules := _modules(node.func, header)):
                weights = parameter(modules, "weights", f"stacked_weights({modules})", 0)
                arguments = code(ast.Tuple([syntax.rewritten(a, change) for a in node.args]))
                keywords = {k.arg: syntax.rewritten(k.value, change) for k in node.keywords}
                listed = ", ".join(f"{name!r}: {code(value)}" for name, value in keywords.items())
                rest = f"{code(weights)}, {arguments}" + (f", {{{listed}}}" if listed else "")
                return expression(f"torch.func.functional_call({modules}[0], {rest})")
            if not (isinstance(node, ast.Subscript) and syntax.names(node) & header.variables):
                return None
            if (dimension := _dimension(node, header, varying)) is not None:
                wanted = f"{syntax.noun(node.value)}_{header.index}"
                tensor = self._tensor(node.value) if _may_be_a_list(node) else atom(node.value)
                whole = _first(tensor, node.value, dimension, header.count)
                return parameter(code(node), wanted, whole, dimension)
            return self._gathered(node, header, varying, change)

        body = [syntax.rewritten(statement, change) for statement in body]
        used = syntax.read_first(body)
        for name, sequence in header.items.items():
            if name in used:
                mapped[name] = self._tensor(sequence), 0
        mapped |= {name: (values, 0) for name, values in header.listed.items()}
        if header.index in used or not mapped:
            tensors = [a for a, _ in mapped.values() if isinstance(expression(a), ast.Name)]
            device = f", device={tensors[0]}.device" if tensors else ""
            mapped[header.index or "_"] = f"torch.arange({header.count}{device})", 0
        dimensions = tuple(dimension for _, dimension in mapped.values())
        options = f", in_dims={dimensions}" if any(dimensions) else ""
        options += ", randomness='different'" if _may_draw(body) else ""
        arguments = ", ".join(argument for argument, _ in mapped.values())
        return list(mapped), body, f"torch.vmap({function}{options})({arguments})"

    def _tensor(self, sequence: ast.expr) -> str:
        return f"torch.stack(list({code(sequence)}))" if self._stacks_lists else atom(sequence)

    def _gathered(
        self, node: ast.Subscript, header: Header, varying: set[str], change: syntax.Change
    ) -> ast.expr:
        """Return `x[i][:, j]` as `x[i, :, j]`, and `x[i : i + n]` as `x[i + torch.arange(n)]`."""
        base, parts = sinks.merged(node)
        at_zero = {name: expression("0") for name in header.variables}
        for place, part in enumerate(parts):
            is_bounded = isinstance(part, ast.Slice) and part.lower and part.upper and not part.step
            if isinstance(part, ast.Slice) and is_bounded and syntax.names(part) & header.variables:
                assert part.lower is not None and part.upper is not None
                width = syntax.substituted(ast.BinOp(part.upper, ast.Sub(), part.lower), at_zero)
                parts[place] = expression(f"{code(part.lower)} + torch.arange({code(width)})")
        if syntax.names(base) & varying or not (self._stacks_lists and _may_be_a_list(node)):
            base = syntax.rewritten(base, change)
        else:
            if code(base) not in header.stacked:
                name = header.stacked[code(base)] = self._names.new(f"{syntax.noun(base)}_stacked")
                header.setup += syntax.statements(f"{name} = {self._tensor(base)}")
            base = expression(header.stacked[code(base)])
        return syntax.subscript(base, [syntax.rewritten(part, change) for part in parts])


def _may_be_a_list(node: ast.Subscript) -> bool:
    """Return whether the first index is a single one, as in `x[i][:, j]` but not `x[:, j]`."""
    while isinstance(node.value, ast.Subscript):
        node = node.value
    return not isinstance(node.slice, ast.Tuple)


def _modules(called: ast.expr, header: Header) -> str | None:
    """Return the list of modules, if this is one of them: `head`, or `self.heads[i]`."""
    if isinstance(called, ast.Subscript) and header.index and code(called.slice) == header.index:
        return atom(called.value)
    return atom(header.items[code(called)]) if code(called) in header.items else None


def _dimension(node: ast.Subscript, header: Header, varying: set[str]) -> int | None:
    """Return the dimension of which `x[:, i]` takes the loop's slice, if `x` stays the same."""
    parts = list(map(code, syntax.indices(node)))
    if syntax.names(node.value) & varying or [p for p in parts if p != ":"] != [header.index]:
        return None
    return parts.index(header.index)


def _first(tensor: str, original: ast.expr, dimension: int, count: str) -> str:
    name = code(original)
    lengths = [f"{name}.size({dimension})", f"{name}.shape[{dimension}]"]
    is_whole = count in lengths or (count, dimension) == (f"len({name})", 0)
    return tensor if is_whole else f"{tensor}[{':, ' * dimension}:{count}]"


def _may_draw(body: list[ast.stmt]) -> bool:
    calls = [code(n.func) for s in body for n in ast.walk(s) if isinstance(n, ast.Call)]
    words = ("self.", "functional_call", "drop", "rand")
    return any(word in called for called in calls for word in words)


def _written(sink: sinks.Sink, values: str, header: Header) -> str:
    """Return the statement that puts all iterations' values where each would have gone."""
    if sink.kind in ("append", "extend"):
        flat = ".flatten(0, 1)" if sink.kind == "extend" else ""
        return f"{code(sink.target)}.extend({values}{flat})"
    if not syntax.names(sink.target) & header.variables:
        if sink.kind == "=":
            raise NotBatchable
        if sink.is_in_place:
            return f"{code(sink.target)} {sink.kind}= {values}.sum(0)"
        return f"{code(sink.target)} = {code(sink.target)} {sink.kind} {values}.sum(0)"
    assert isinstance(sink.target, ast.Subscript)
    base, parts = sinks.merged(sink.target)
    first = {name: expression(f"{atom(items)}[0]") for name, items in header.items.items()}
    parts = [syntax.substituted(p, first) if isinstance(p, ast.Slice) else p for p in parts]
    places = [n for n, part in enumerate(parts) if syntax.names(part) & header.variables]
    dimension = sum(isinstance(part, ast.Slice) for part in parts[: places[0]])
    if any(code(part) == "..." for part in parts[: places[0]]):
        dimension = -1 - sum(isinstance(part, ast.Slice) for part in parts[places[-1] :])
    if header.setup and header.listed and sink.kind != "=":
        raise NotBatchable  # adding at a repeated index would count only once
    for place in places:
        name = code(parts[place])
        if name == header.index and len(places) == 1:
            parts[place] = ast.Slice(None, expression(header.count))
        elif name in header.listed:
            parts[place] = expression(header.listed[name])
        else:
            raise NotBatchable
    moved = f".movedim(0, {dimension})" if dimension else ""
    operator = "=" if sink.kind == "=" else f"{sink.kind}="
    return f"{code(syntax.subscript(base, parts))} {operator} {values}{moved}"
