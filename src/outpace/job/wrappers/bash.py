"""Shell scripts: the programs that one starts, with their arguments and variables."""

import itertools
import re
import shutil
from dataclasses import replace
from pathlib import PurePath

from tree_sitter import Node

from outpace.job import bash_syntax
from outpace.job.wrappers.expansion import Scope, Script
from outpace.job.wrappers.traced import Call, Sources, Span, Text, Word, joined, made, span_of

SHELLS = ("bash", "sh", "zsh", "dash")
_BRANCHES = ("if_statement", "case_statement", "list")
_MOST_STEPS = 20_000
_MOST_DEPTH = 60


def calls(call: Call, sources: Sources) -> list[Call] | None:
    """Return what `bash FILE`, `bash -c SCRIPT` or an executable script starts."""
    words = call.plain
    index = 0
    if PurePath(words[0]).name in SHELLS:
        index = 1
        while index < len(words) and words[index].startswith(("-", "+")):
            if re.fullmatch(r"-[a-z]*c", words[index]) and index + 1 < len(words):
                return run(call.given[index + 1].text, call, sources, _after(call, index + 2))
            index += 2 if re.fullmatch(r"[-+][a-z]*o", words[index]) else 1
    path = "".join(words[index : index + 1])
    name = sources.find(path if index or "/" in path else shutil.which(path) or path, call.folders)
    if name is None or name in call.files:
        return None
    has_shebang = re.match(rf"\ufeff?#![^\n]*\b({'|'.join(SHELLS)})\b", sources.text(name))
    if not (index or has_shebang or name.endswith(".sh") or call.launchers[-1:] == ("sbatch",)):
        return None
    inside = replace(call.inside(name), folders=(*call.folders, (sources.project / name).parent))
    return run(sources.traced(name), inside, sources, _after(call, index))


def run(text: Text, call: Call, sources: Sources, arguments: list[Word]) -> list[Call]:
    """Return the calls of a script that `call` runs."""
    shell = _Shell(call, sources, arguments)
    shell.run(text)
    return shell.calls


def _after(call: Call, index: int) -> list[Word]:
    """Return the words after the one at `index`, with the end markers among them."""
    return Scope({}, list(call.words)).reach(index + 1)


class _Shell:
    """Goes through each statement once, in order. Every branch is taken, and no loop repeats."""

    def __init__(self, call: Call, sources: Sources, arguments: list[Word]) -> None:
        self.calls: list[Call] = []
        self._call = call
        self._sources = sources
        self._scope = Scope(
            {name: [Word(value)] for name, value in call.variables.items()}, arguments
        )
        self._exported = set(call.variables)
        self._exports_all = False
        self._functions: dict[str, tuple[Script, Node]] = {}
        self._steps = 0
        self._depth = 0
        self._branches = 0

    def run(self, text: Text) -> None:
        script = Script(text[1:] if text and text[0].letter == "\ufeff" else text)
        self._visit(script, script.root)

    def _visit(self, script: Script, node: Node) -> None:
        self._steps += 1
        if self._steps > _MOST_STEPS or self._depth > _MOST_DEPTH:
            return
        self._depth += 1
        self._branches += node.type in _BRANCHES
        if node.type == "command":
            self._command(script, node)
        elif node.type == "variable_assignment":
            self._assign(script, node)
        elif node.type in ("declaration_command", "unset_command"):
            self._declare(script, node)
        elif node.type == "function_definition":
            name = script.spelling(node.child_by_field_name("name"))
            self._functions[name] = (script, node.children[-1])
        elif node.type == "while_statement" and re.search(
            r"\b(shift|getopts)\b", script.spelling(node)
        ):
            self._read_options(script, node)
        else:
            if node.type == "for_statement" and (first := node.child_by_field_name("value")):
                name = script.spelling(node.child_by_field_name("variable"))
                self._scope.variables[name] = script.words(first, self._scope)[:1]
            for child in node.named_children:
                self._visit(script, child)
        self._branches -= node.type in _BRANCHES
        self._depth -= 1

    def _assign(self, script: Script, node: Node) -> None:
        name = script.spelling(node.child_by_field_name("name"))
        value = node.child_by_field_name("value")
        old = self._scope.variables.get(name)
        if value:  # as in `LOG=$(python train.py)`
            self._visit(script, value)
        appends = any(child.type == "+=" for child in node.children)
        if value and value.type == "array":
            elements = [child for child in value.named_children if child.type != "comment"]
            new = [word for element in elements for word in script.words(element, self._scope)]
            new = [*(old or []), *new] if appends else new
        else:
            kept: Text = joined(old or []) if appends else ()
            new = [Word(kept + script.value(value, self._scope))]
        if not (self._branches and old and self._sources.keeps(joined(old))):
            self._scope.variables[name] = new
        if self._exports_all:
            self._exported.add(name)

    def _declare(self, script: Script, node: Node) -> None:
        exports = re.match(r"export|\w+ -\w*x", script.spelling(node))
        for child in node.named_children:
            name = script.spelling(child.child_by_field_name("name") or child)
            if child.type == "variable_assignment":
                self._assign(script, child)
            if node.type == "unset_command":
                self._scope.variables.pop(name, None)
            elif exports:
                self._exported.add(name)

    def _command(self, script: Script, node: Node) -> None:
        scope = self._scope
        nodes = bash_syntax.words_of(node)
        words = [word for child in nodes for word in script.words(child, scope)]
        call = replace(self._call, words=tuple(words), launchers=())
        if not call.given:
            return
        program, *arguments = call.plain
        if program in self._functions:
            outer = scope.arguments
            scope.arguments = words[1:]
            self._visit(*self._functions[program])
            scope.arguments = outer
        elif program in ("source", ".") and arguments:
            if name := self._sources.find(arguments[0], call.folders):
                self._call = self._call.inside(name)
                self.run(self._sources.traced(name))
        elif program == "eval":
            self.run(joined(words[1:]))
        elif program in ("cd", "pushd") and arguments:
            known = (
                arguments[0].rpartition("$")[2].lstrip("/") if "$" in arguments[0] else arguments[0]
            )
            folders = dict.fromkeys(
                [*(folder / known for folder in call.folders[:4]), *call.folders]
            )
            self._call = replace(self._call, folders=tuple(folders))
        elif program == "shift":
            count = int(arguments[0]) if "".join(arguments).isdecimal() else 1
            scope.arguments = scope.reach(count)
        elif program == "set":
            for option in itertools.takewhile(lambda word: word != "--", arguments):
                if re.fullmatch(r"[-+][a-zA-Z]*a[a-zA-Z]*", option):
                    self._exports_all = option.startswith("-")
            scope.arguments = words[2:] if arguments[:1] == ["--"] else scope.arguments
        else:
            end = script.ended(Word((), is_end=True), nodes[-1])
            site = span_of(script.raw(node)[:1]) or Span(call.site.file, 0, 0)
            variables = self._environment(script, node)
            self.calls.append(replace(call, words=(*words, end), variables=variables, site=site))

    def _environment(self, script: Script, command: Node) -> dict[str, Text]:
        found = {
            name: joined(words)
            for name, words in self._scope.variables.items()
            if name in self._exported
        }
        for child in command.named_children:
            if child.type == "variable_assignment":
                value = script.value(child.child_by_field_name("value"), self._scope)
                found[script.spelling(child.child_by_field_name("name"))] = value
        return found

    def _read_options(self, script: Script, loop: Node) -> None:
        """Follow a loop that parses the script's options, with `shift` or with getopts.

        An example is `while ...; do case $1 in --size) SIZE=$2; shift 2;; ...`.
        """
        scope = self._scope
        left = list(scope.arguments)
        dash = "-" if "getopts" in script.spelling(loop) else ""
        for item in _case_items(loop):
            patterns = [
                dash + script.spelling(p).strip("\"'") for p in item.children_by_field_name("value")
            ]
            names = {pattern.partition("=")[0] for pattern in patterns if pattern.startswith("-")}
            self._call = replace(self._call, options=self._call.options | names)
            joins = any("=" in pattern for pattern in patterns)
            found = (
                i
                for i, w in enumerate(left)
                if w.plain.partition("=")[0] in names and ("=" in w.plain) == joins
            )
            if (index := next(found, None)) is not None:
                body = script.spelling(item)
                count = 2 if re.search(r"\$\{?(2|OPTARG)|shift\b[^$]*\$\{?1", body) else 1
                scope.arguments = left[index : index + count]
                scope.variables["OPTARG"] = scope.arguments[1:] or [Word(made(""))]
                del left[index : index + count]
                self._visit(script, item)
            elif patterns == ["*"]:
                scope.arguments = list(left)
                scope.first_is_rest = True
                self._visit(script, item)
                scope.first_is_rest = False
        scope.arguments = left if re.search(r"\bbreak\b", script.spelling(loop)) else []


def _case_items(node: Node) -> list[Node]:
    if node.type == "case_item":
        return [node]
    return [item for child in node.named_children for item in _case_items(child)]
