"""Python scripts that start the job as another process: `subprocess`, `os.system`, `os.exec`."""

import ast
import re
import tomllib
from dataclasses import replace
from pathlib import PurePath

from outpace.job import shell
from outpace.job.wrappers import bash
from outpace.job.wrappers.python_values import Evaluator, Value
from outpace.job.wrappers.traced import Call, Sources, Word, assignment, made, plain

_STARTS_PROCESSES = re.compile(
    r"\bsubprocess\b|\b(system|popen|exec[lv]p?e?)\(|\bsys\.argv\s*(\[:\]\s*)?="
)
_STARTS = re.compile(r"(\w+\.)?(run|call|check_call|check_output|Popen|system|popen|exec[lv]p?e?)")
_MOST_DEPTH = 4


def calls(call: Call, sources: Sources) -> list[Call] | None:
    """Return the processes that a Python file starts. The file may still be the job itself."""
    name = file_of(call, sources)
    if name is None or name in call.files or not _STARTS_PROCESSES.search(sources.text(name)):
        return None
    try:
        module = ast.parse(sources.text(name).removeprefix("\ufeff").encode("utf-8", "replace"))
        script = _Script(name, call, sources)
        script.run(module.body, in_branch=False)
        script.run_uncalled_functions()
    except (SyntaxError, ValueError, RecursionError):  # the job's Python may be newer than ours
        return None
    return script.calls


def file_of(call: Call, sources: Sources) -> str | None:
    """Return the project's Python file that a call runs, or None.

    The call may name a script, a module after `-m`, or a console script.
    """
    words = call.plain
    index = shell.entry_index(words)
    if words[index].endswith(".py"):
        return sources.find(words[index], call.folders)
    is_module = index and words[index - 1] in ("-m", "--module")
    module = (
        words[index] if is_module else _console_scripts(sources).get(PurePath(words[0]).name, "")
    )
    stem = module.partition(":")[0].replace(".", "/")
    paths = [
        f"{root}{stem}{end}"
        for root in ("", "src/")
        for end in (".py", "/__main__.py", "/__init__.py")
    ]
    return next(filter(None, (sources.find(path, call.folders) for path in paths if stem)), None)


def _console_scripts(sources: Sources) -> dict[str, str]:
    try:
        data = tomllib.loads(sources.text("pyproject.toml").removeprefix("\ufeff"))
        tables = [data.get("project", {}), data.get("tool", {}).get("poetry", {})]
        return {
            name: str(target)
            for table in tables
            for name, target in table.get("scripts", {}).items()
        }
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


class _Script:
    """Goes through each statement once, in order, and follows calls of the file's functions."""

    def __init__(self, name: str, call: Call, sources: Sources) -> None:
        self.calls: list[Call] = []
        entry = call.words.index(call.given[shell.entry_index(call.plain)])
        self._call = replace(
            call.inside(name),
            folders=(*call.folders, (sources.project / name).parent),
            launchers=(),
        )
        self._sources = sources
        self._values = Evaluator(
            name, sources.traced(name), list(call.words[entry:]), dict(call.variables)
        )
        self._unparsed = list(call.words[entry + 1 :])
        self._parsed: dict[str, Value] = {}
        self._functions: dict[str, ast.FunctionDef] = {}
        self._entered: list[str] = []
        self._depth = 0

    def run(self, statements: list[ast.stmt], in_branch: bool) -> Value | None:
        """Go through the statements, and return the value that they return, if any."""
        result = None
        for statement in statements:
            match statement:
                case ast.FunctionDef():
                    self._functions[statement.name] = statement
                case ast.Assign(targets=[target, *_]) | ast.AnnAssign(target=target) if (
                    statement.value
                ):
                    assigned = self._value(statement.value, statement)
                    self._assign(target, assigned, statement, in_branch)
                case ast.AugAssign():
                    old = self._values.value(statement.target)
                    added = self._value(statement.value, statement)
                    new = self._values.combined(old, statement.op, added, statement.value)
                    self._assign(statement.target, new, statement, in_branch=False)
                case ast.Expr() | ast.Return() | ast.Raise():
                    node = statement.exc if isinstance(statement, ast.Raise) else statement.value
                    value = self._value(node, statement) if node else None
                    result = value if isinstance(statement, ast.Return) else result
                case ast.For():
                    for _ in self._values.each(statement.target, statement.iter):
                        self.run(statement.body, in_branch)
                case _:
                    for header in [
                        *getattr(statement, "items", []),
                        getattr(statement, "test", ast.Pass()),
                    ]:
                        self._do_inner_calls(header, statement)
                    branches = False
                    if isinstance(statement, ast.If):
                        branches = "__name__" not in ast.unparse(statement.test)
                    body = [*getattr(statement, "body", []), *getattr(statement, "orelse", [])]
                    result = self.run(body, in_branch or branches) or result
        return result

    def run_uncalled_functions(self) -> None:
        """Go through each function that the file itself does not call.

        A console script or a decorator may call it.
        """
        for name, function in list(self._functions.items()):
            if name not in self._entered:
                self._enter(function, ast.Call(ast.Name(name), [], []), function)

    def _value(self, node: ast.expr, statement: ast.stmt) -> Value:
        """Return the value of an expression, after following the calls in it."""
        if not isinstance(node, ast.Call):
            self._do_inner_calls(node, statement)
            return self._values.value(node)
        spelling = ast.unparse(node.func)
        method = spelling.rpartition(".")[2]
        if spelling in self._functions:
            returned = self._enter(self._functions[spelling], node, statement)
            return returned or self._values.value(node)
        if _STARTS.fullmatch(spelling):
            self._start(node, method, statement)
        elif method == "add_argument":
            self._add_option(node)
        elif method in ("parse_args", "parse_known_args"):
            return self._parsed
        elif isinstance(node.func, ast.Attribute):
            self._change(self._value(node.func.value, statement), node, statement)
        for argument in () if _STARTS.fullmatch(spelling) else node.args:
            self._do_inner_calls(argument, statement)
        return self._values.value(node)

    def _do_inner_calls(self, node: ast.AST, statement: ast.stmt) -> None:
        """Follow the calls that are nested in an expression.

        Examples are `run(...).returncode`, `sys.exit(main())` and a comprehension.
        """
        spelling = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        if isinstance(node, ast.Call) and (
            spelling in self._functions or _STARTS.fullmatch(spelling)
        ):
            self._value(node, statement)
        else:
            for child in ast.iter_child_nodes(node):
                self._do_inner_calls(child, statement)

    def _enter(
        self, function: ast.FunctionDef, call: ast.Call, statement: ast.stmt
    ) -> Value | None:
        """Go through a function's body with the arguments of `call`, and return its result."""
        if self._depth >= _MOST_DEPTH or len(self._entered) > 200:
            return None
        parameters = [argument.arg for argument in function.args.args]
        nodes = dict(zip(parameters[::-1], function.args.defaults[::-1], strict=False))
        nodes |= dict(zip(parameters, call.args, strict=False))
        nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
        self._values.names |= {name: self._value(node, statement) for name, node in nodes.items()}
        if function.args.vararg:
            self._values.names[function.args.vararg.arg] = self._values.words(
                call.args[len(parameters) :]
            )
        self._entered.append(function.name)
        self._depth += 1
        result = self.run(function.body, in_branch=False)
        self._depth -= 1
        return result

    def _assign(self, target: ast.expr, value: Value, statement: ast.stmt, in_branch: bool) -> None:
        holder = self._values.names
        key = ast.unparse(target).removesuffix("[:]")
        if isinstance(target, ast.Tuple) and value is self._parsed:  # from `parse_known_args`
            holder |= dict(
                zip(map(ast.unparse, target.elts), (self._parsed, self._unparsed), strict=False)
            )
            return
        if isinstance(target, ast.Subscript) and isinstance(
            owner := self._values.value(target.value), dict
        ):
            holder = owner
            key = plain(self._values.text(target.slice))
        old = holder.get(key)
        if not (in_branch and isinstance(old, tuple) and self._sources.keeps(old)):
            holder[key] = value
        if key == "sys.argv" and isinstance(value, list):
            # A script sets it before `runpy`, or before it calls the job's `main`.
            self._add_call([Word(made("python")), *value], self._call, statement)

    def _change(self, owner: Value, node: ast.Call, statement: ast.stmt) -> None:
        """Apply a call of `append`, `extend`, `update` or `setdefault` to its list or mapping."""
        method = ast.unparse(node.func).rpartition(".")[2]
        first = self._values.value(node.args[0]) if node.args else {}
        if isinstance(owner, list) and method == "append" and node.args:
            whole = self._values.span(statement, "statement")
            owner.append(replace(self._values.words(node.args)[0], ends=(whole,)))
        elif isinstance(owner, list) and method == "extend" and isinstance(first, list):
            owner += first
        elif isinstance(owner, dict) and method == "update" and isinstance(first, dict):
            owner |= first | {
                str(keyword.arg): self._values.value(keyword.value) for keyword in node.keywords
            }
        elif isinstance(owner, dict) and method == "setdefault" and len(node.args) == 2:
            owner.setdefault(
                plain(self._values.text(node.args[0])), self._values.value(node.args[1])
            )

    def _add_option(self, node: ast.Call) -> None:
        """Follow `add_argument`: take the option's value from the arguments, or its default."""
        names = [plain(self._values.text(argument)) for argument in node.args]
        keywords = {keyword.arg: keyword.value for keyword in node.keywords}
        destination = (
            plain(self._values.text(keywords["dest"]))
            if "dest" in keywords
            else max(names, key=len, default="")
        )
        destination = destination.lstrip("-").replace("-", "_")
        self._call = replace(self._call, options=self._call.options | set(names))
        if "default" in keywords:
            self._parsed[destination] = self._values.value(keywords["default"])
        words = self._unparsed
        index = next(
            (i for i, word in enumerate(words) if word.plain.partition("=")[0] in names), None
        )
        if "nargs" in keywords and re.search(r"REMAINDER|'\.\.\.'", ast.unparse(keywords["nargs"])):
            self._parsed[destination] = words
        elif index is not None:
            word = words.pop(index)
            if "=" in word.plain:
                self._parsed[destination] = assignment(word)[1]
            elif "action" not in keywords and index < len(words):
                self._parsed[destination] = words.pop(index).text

    def _start(self, node: ast.Call, method: str, statement: ast.stmt) -> None:
        """Record the process that a call such as `subprocess.run` or `os.execv` starts."""
        arguments = [
            *node.args,
            *(keyword.value for keyword in node.keywords if keyword.arg == "args"),
        ]
        given = next((keyword.value for keyword in node.keywords if keyword.arg == "env"), None)
        if method.startswith("exec"):
            given = arguments.pop() if arguments and method.endswith("e") else None
            arguments = [ast.List(arguments[1:])] if method.startswith("execl") else arguments[1:]
        variables = self._values.value(given) if given else None
        variables = variables if isinstance(variables, dict) else self._values.names["os.environ"]
        entries = dict(variables).items()  # type: ignore[arg-type]
        texts = {name: value for name, value in entries if isinstance(value, tuple)}
        folders = [
            plain(self._values.text(keyword.value))
            for keyword in node.keywords
            if keyword.arg == "cwd"
        ]
        inside = [start / folder for folder in folders for start in self._call.folders]
        call = replace(self._call, variables=texts, folders=(*inside, *self._call.folders))
        command = self._value(arguments[0], statement) if arguments else None
        if isinstance(command, list):
            self._add_call(command, call, statement)
        elif isinstance(command, tuple) and plain(command) != "$":
            self.calls += bash.run(command, call, self._sources, [])

    def _add_call(self, words: list[Word], call: Call, statement: ast.stmt) -> None:
        if any(not word.is_end for word in words):
            ends = tuple(
                span
                for word in reversed(words)
                for span in word.ends
                if span.file == call.files[-1]
            )
            site = self._values.span(statement)
            self.calls.append(replace(call, words=(*words, Word((), ends, is_end=True)), site=site))
