"""Makefiles: the programs that the recipes of a target start.

Functions such as `$(shell ...)` give unknown text.
"""

import re
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import PurePath

from outpace.job.command import ASSIGNMENT
from outpace.job.wrappers import bash
from outpace.job.wrappers.traced import (
    UNKNOWN,
    Call,
    Sources,
    Text,
    assignment,
    made,
    plain,
    span_of,
    used_at,
)

_NAMES = ("GNUmakefile", "makefile", "Makefile")
_LINE = re.compile(r"(?:\\\r?\n|[^\r\n])+")
_VARIABLE = re.compile(
    r"\s*((?:(?:export|override)\s+)*)([\w.-]+)\s*(\?=|\+=|:{0,3}=|!=)[ \t]*(.*?)\s*(?:#.*)?", re.S
)
_RULE = re.compile(r"([^\s:=#][^:=#]*)::?(?!=)\s*(.*)", re.S)
_REFERENCE = re.compile(r"\$(?:\$|\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)|\{[^{}]*\}|.)")
_END_OF_DEFINITION = re.compile(r"^\s*endef\b", re.MULTILINE)
_VALUED = ("-f", "--file", "--makefile", "-C", "--directory", "-I", "-o", "-W")
_MOST_DEPTH = 20


@dataclass
class _Rule:
    prerequisites: list[str] = field(default_factory=list)
    recipe: list[Text] = field(default_factory=list)
    assignments: list[Text] = field(default_factory=list)


def is_make(words: list[str]) -> bool:
    return PurePath("".join(words[:1])).name in ("make", "gmake")


def calls(call: Call, sources: Sources) -> list[Call] | None:
    """Return the calls that `make` starts for its goals, or None if the call is not make."""
    if not is_make(call.plain):
        return None
    given: dict[str, Text] = {}
    options: dict[str, str] = {}
    targets: list[str] = []
    words = iter(call.given[1:])
    for word in words:
        flag, equals, value = word.plain.partition("=")
        if flag in _VALUED:
            options[flag] = value if equals else next(words, word).plain
        elif ASSIGNMENT.fullmatch(word.plain):
            given.update([assignment(word)])
        elif not flag.startswith("-") and not flag.isdecimal():  # as in `-j 4`
            targets.append(word.plain)
    folder = options.get("-C") or options.get("--directory") or "."
    call = replace(call, folders=tuple(start / folder for start in call.folders))
    files = [options[flag] for flag in _VALUED[:3] if flag in options] or _NAMES
    name = next(filter(None, (sources.find(file, call.folders) for file in files)), None)
    if name is None:
        return []
    makefile = _Makefile(call, sources, given)
    makefile.read(name)
    first = [target for target in makefile.rules if not target.startswith(".")][:1]
    goals = targets or plain(makefile.value(".DEFAULT_GOAL")).split() or first
    return [found for goal in goals for found in makefile.calls(goal)]


def _without_prefixes(line: Text) -> Text:
    return line[len(line) - len(plain(line).lstrip("\t\r\n @-+")) :]


class _Makefile:
    def __init__(self, call: Call, sources: Sources, given: dict[str, Text]) -> None:
        self.rules: dict[str, _Rule] = {}
        self._call = call
        self._sources = sources
        # A make that another one started gets that one's command-line variables too.
        inherited = plain(call.variables.get("MAKEOVERRIDES", ())).split()
        self._given = {*given, *inherited}
        self._variables = {**call.variables, "MAKE": made("make"), "CURDIR": made(UNKNOWN), **given}
        self._variables["MAKEOVERRIDES"] = made(" ".join(self._given))
        self._exported = {*call.variables, *given, "MAKEOVERRIDES"}
        self._exports_all = False
        self._branches = 0
        self._made: set[str] = set()

    def read(self, name: str) -> None:
        self._call = self._call.inside(name)
        text = self._sources.traced(name)
        letters = plain(text)
        current: list[_Rule] = []
        position = 0
        while found := _LINE.search(letters, position):
            position = found.end()
            bom_length = 1 if found[0].startswith("\ufeff") else 0
            line = text[found.start() + bom_length : found.end()]
            keyword, *rest = plain(line).partition("#")[0].split() or [""]
            if found[0].startswith("\t") and current:
                for rule in current:
                    rule.recipe.append(line)
            elif (
                keyword == "define"
                and rest
                and (end := _END_OF_DEFINITION.search(letters, position))
            ):
                self._variables[rest[0]] = text[position : end.start()]
                position = end.end()
            elif _VARIABLE.fullmatch(plain(line)):
                self._assign(line)
            elif keyword in ("ifeq", "ifneq", "ifdef", "ifndef", "endif"):
                self._branches += -1 if keyword == "endif" else 1
            elif keyword in ("export", ".EXPORT_ALL_VARIABLES:"):
                self._exported.update(rest)
                self._exports_all |= not rest
            elif keyword in ("include", "-include", "sinclude"):
                included = (self._sources.find(path, self._call.folders) for path in rest)
                for other in filter(None, included):
                    if self._call.files.count(other) < 3:
                        self.read(other)
            elif rule_line := _RULE.fullmatch(plain(line)):
                current = self._add_rules(line[: rule_line.end(1)], line[rule_line.start(2) :])

    def value(self, name: str, depth: int = 0) -> Text:
        return self._expanded(self._variables.get(name, ()), depth + 1)

    def calls(self, target: str) -> list[Call]:
        patterns = (
            name
            for name in self.rules
            if "%" in name and fnmatchcase(target, name.replace("%", "?*"))
        )
        rule = self.rules.get(target if target in self.rules else next(patterns, ""))
        if rule is None or target in self._made:
            return []
        self._made.add(target)
        outer = dict(self._variables)
        for line in rule.assignments:
            self._assign(line)
        found = [call for name in rule.prerequisites for call in self.calls(name)]
        names = self._variables if rule.recipe else ()
        variables = {
            name: self.value(name) for name in names if self._exports_all or name in self._exported
        }
        call = replace(
            self._call, variables=variables, options=self._call.options | {*self._variables}
        )
        lines = [_without_prefixes(self._expanded(line, 0)) for line in rule.recipe]
        scripts = lines
        if ".ONESHELL" in self.rules:
            scripts = [tuple(char for line in lines for char in line + made("\n"))]
        for script in scripts:
            found += bash.run(script, call, self._sources, [])
        self._variables = outer
        return found

    def _add_rules(self, targets: Text, rest: Text) -> list[_Rule]:
        rules = [
            self.rules.setdefault(name, _Rule())
            for name in plain(self._expanded(targets, 0)).split()
        ]
        needed, semicolon, _ = plain(rest).partition("#")[0].partition(";")
        for rule in rules:
            if _VARIABLE.fullmatch(plain(rest)):
                rule.assignments.append(rest)
            else:
                rule.prerequisites += plain(self._expanded(rest[: len(needed)], 0)).split()
                rule.recipe += [rest[len(needed) + 1 :]] if semicolon else []
        return rules

    def _assign(self, line: Text) -> None:
        found = _VARIABLE.fullmatch(plain(line))
        assert found is not None
        modifiers = found[1]
        name = found[2]
        how = found[3]
        value = line[found.start(4) : found.end(4)]
        old = self._variables.get(name)
        if "export" in modifiers:
            self._exported.add(name)
        is_fixed = name in self._given and "override" not in modifiers
        if (
            is_fixed
            or (how == "?=" and old is not None)
            or (self._branches and self._sources.keeps(old))
        ):
            return
        if how == "!=":
            value = made(UNKNOWN, span_of(value))
        elif how.startswith(":"):
            value = self._expanded(value, 0)
        self._variables[name] = old + made(" ") + value if old and how == "+=" else value

    def _expanded(self, text: Text, depth: int) -> Text:
        letters = "".join(char.letter for char in text)
        found: Text = ()
        position = 0
        for reference in _REFERENCE.finditer(letters):
            raw = text[reference.start() : reference.end()]
            name = reference[0][1:].strip("(){}")
            if name == "$":
                value = raw[:1]
            elif (
                re.fullmatch(r"[\w.-]+", name)
                and depth < _MOST_DEPTH
                and len(found) < len(text) + 10_000
            ):
                value = used_at(self.value(name, depth), span_of(raw))
            else:
                value = made(UNKNOWN, span_of(raw))
            found += text[position : reference.start()] + value
            position = reference.end()
        return found + text[position:]
