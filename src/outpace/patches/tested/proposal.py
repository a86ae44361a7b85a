"""Versions of a block of statements, of which a trial on real values may accept one."""

import ast
import textwrap
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from outpace.diagnose.blocks import Block, Code
from outpace.diagnose.profile import Scene
from outpace.job.patch import Edit, edited, lines_of
from outpace.patches import syntax
from outpace.patches.script import Script


@dataclass
class Version:
    edits: list[Edit]
    """The edits inside the block."""
    other_edits: list[Edit] = field(default_factory=list)
    setup: str = ""
    """The imports and definitions that `other_edits` add or change, for the trial to run."""


@dataclass
class Proposal:
    script: Script
    first: ast.stmt
    last: ast.stmt
    versions: list[Version]

    @property
    def can_be_tried(self) -> bool:
        """Whether a trial sees all the block's effects. It does not see attributes being set."""
        nodes = (node for statement in self._statements for node in ast.walk(statement))
        return not any(isinstance(n, ast.Attribute) and isinstance(n.ctx, ast.Store) for n in nodes)

    @property
    def _statements(self) -> list[ast.stmt]:
        body = self.script.siblings(self.first)
        return body[body.index(self.first) : body.index(self.last) + 1]

    def covers(self, location: str) -> bool:
        lines = range(self.first.lineno, (self.last.end_lineno or 0) + 1)
        return not self.script.source.lines_at([location]).isdisjoint(lines)

    def block(self) -> Block:
        script = self.script
        own = self._statements
        written = syntax.written(own)
        return Block(
            file=script.source.name,
            function=getattr(script.scope(self.first), "name", "<module>"),
            first=self.first.lineno,
            last=self.last.end_lineno or 0,
            reads=sorted(syntax.read_first(own)),
            # A list or a tensor that is changed in place may be the caller's.
            results=sorted(
                written & script.read_later(self.last) | syntax.changed(own) - syntax.assigned(own)
            ),
            original=Code(statements=self._text([])),
            versions=[
                Code(statements=self._text(version.edits), setup=f"import torch\n{version.setup}")
                for version in self.versions
            ],
        )

    def _text(self, edits: list[Edit]) -> str:
        source = self.script.source
        lines = lines_of(edited({source.name: source.text}, edits)[source.name])
        after = len(lines_of(source.text)) - (self.last.end_lineno or 0)
        text = "".join(lines[self.first.lineno - 1 : len(lines) - after])
        # Comments may be indented less than the statements, so the parser removes the indentation.
        is_indented = bool(self.first.col_offset)
        tree = ast.parse(f"if True:\n{text}" if is_indented else text)
        body = tree.body[0].body if is_indented and isinstance(tree.body[0], ast.If) else tree.body
        return textwrap.dedent("\n".join(map(syntax.code, body)))


@dataclass(frozen=True)
class TestedRewrite:
    """A rewrite that is offered only where a trial finds it equal and faster."""

    name: str
    title: str
    proposals: Callable[[Script, Scene], Iterable[Proposal]]
