"""Look names up in vLLM's source without importing it, which would need a GPU and its kernels."""

import ast
import re
import zipfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from worker.vllm.borrowed import Borrowed, Hook, Version

_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass(frozen=True, slots=True)
class _Definition:
    module: str
    node: ast.AST


class Source:
    """`root` holds the package: it is a wheel, or a folder such as site-packages."""

    def __init__(self, root: Path | zipfile.Path) -> None:
        self._root = root
        self._modules: dict[str, ast.Module | None] = {}

    def misfits(self, rows: Iterable[Borrowed], version: Version) -> dict[Hook, list[str]]:
        found: dict[Hook, list[str]] = {}
        for row in rows:
            for name in row.names if row.applies_to(version) else ():
                if problem := self._problem(row.owner, name):
                    found.setdefault(row.hook, []).append(problem)
        return found

    def _problem(self, owner: str, name: str) -> str | None:
        use = ast.parse(name, mode="eval").body
        target = use.func if isinstance(use, ast.Call) else use
        target = use.value if isinstance(use, ast.Subscript) else target
        module, *within = owner.split(":")
        first, *rest = *within, *ast.unparse(target).split(".")
        found = self._global(module, first)
        for part in rest:
            found = found and self._member(found, part)
        full = ".".join([module, first, *rest])
        if found is None:
            return f"{full} is missing"
        if isinstance(use, ast.Call) and (reason := self._refusal(found, use)):
            return f"{full} {reason}"
        if isinstance(use, ast.Subscript):
            ours = {node.id for node in ast.walk(use.slice) if isinstance(node, ast.Name)}
            if new := _abstract(found.node) - ours:
                return f"{full} also requires {', '.join(sorted(new))}"
        return None

    def _file(self, module: str) -> Path | zipfile.Path | None:
        stem = module.replace(".", "/")
        files = self._root / f"{stem}/__init__.py", self._root / f"{stem}.py"
        return next((file for file in files if file.exists()), None)

    def _statements(self, module: str) -> Iterator[ast.stmt]:
        if module not in self._modules:
            file = self._file(module) if module.partition(".")[0] == "vllm" else None
            self._modules[module] = ast.parse(file.read_bytes()) if file else None
        tree = self._modules[module]
        return _flattened(tree.body if tree else [])

    def _global(self, module: str, name: str) -> _Definition | None:
        for node in self._statements(module):
            if name in _bound_by(node):
                return _Definition(module, node)
            if isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        return self._global(self._origin(module, node), alias.name)
        return None

    def _origin(self, module: str, node: ast.ImportFrom) -> str:
        if not node.level:
            return node.module or ""
        file, parts = self._file(module), module.split(".")
        parts += ["__init__"] if file and file.name == "__init__.py" else []
        return ".".join([*parts[: -node.level], *filter(None, [node.module])])

    def _ancestry(self, found: _Definition) -> Iterator[tuple[str, ast.ClassDef]]:
        """A class, then those of vLLM's that it inherits from."""
        if isinstance(found.node, ast.ClassDef):
            yield found.module, found.node
            for base in found.node.bases:
                name = ast.unparse(base).partition("[")[0]
                if parent := self._global(found.module, name):
                    yield from self._ancestry(parent)

    def _member(self, owner: _Definition, name: str) -> _Definition | None:
        for module, cls in self._ancestry(owner):
            for node in reversed(list(_flattened(cls.body))):  # Overloads come first.
                if name in _bound_by(node):
                    return _Definition(module, node)
            for part in ast.walk(cls):
                stored = isinstance(part, ast.Attribute) and isinstance(part.ctx, ast.Store)
                if stored and ast.unparse(part) == f"self.{name}":
                    return _Definition(module, part)
        return None

    def _refusal(self, found: _Definition, call: ast.Call) -> str | None:
        if isinstance(found.node, ast.ClassDef):
            if (init := self._member(found, "__init__")) is None:
                return _unbound(call, *self._fields(found))
            found = init
        if not isinstance(found.node, _Function):
            return "is not a function"
        return _unbound(call, *_parameters(found.node))

    def _fields(self, found: _Definition) -> tuple[list[str], set[str], set[str]]:
        """As `_parameters`, for a dataclass or a struct."""
        fields = {
            ast.unparse(node.target): node.value
            for _, cls in reversed(list(self._ancestry(found)))
            for node in cls.body
            if isinstance(node, ast.AnnAssign) and "ClassVar" not in ast.unparse(node.annotation)
        }
        return list(fields), set(fields), {name for name in fields if fields[name] is None}


def version_of(text: str) -> Version:
    return tuple(int(number) for number in re.findall(r"\d+", text)[:2])


def _flattened(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        if isinstance(node, ast.If | ast.Try):
            yield from _flattened([*node.body, *node.orelse])
        else:
            yield node


def _bound_by(node: ast.stmt) -> list[str]:
    if isinstance(node, _Function | ast.ClassDef):
        return [node.name]
    if isinstance(node, ast.Assign):
        return [ast.unparse(target) for target in node.targets]
    return [ast.unparse(node.target)] if isinstance(node, ast.AnnAssign) else []


def _abstract(cls: ast.AST) -> set[str]:
    return {
        node.name
        for node in ast.iter_child_nodes(cls)
        if isinstance(node, _Function)
        and any(ast.unparse(it).endswith("abstractmethod") for it in node.decorator_list)
    }


def _parameters(function: _Function) -> tuple[list[str], set[str], set[str]]:
    """The positional parameters, those that a keyword can name, and the required ones."""
    given = function.args
    positional = [it.arg for it in (*given.posonlyargs, *given.args)]
    required = set(positional[: len(positional) - len(given.defaults)])
    pairs = zip(given.kwonlyargs, given.kw_defaults, strict=True)
    required |= {it.arg for it, default in pairs if default is None}
    named = {it.arg for it in (*given.args, *given.kwonlyargs)}
    implicit = {"self", "cls"}
    return [name for name in positional if name not in implicit], named, required - implicit


def _unbound(
    call: ast.Call, positional: list[str], named: set[str], required: set[str]
) -> str | None:
    if len(call.args) > len(positional):
        return f"takes fewer than {len(call.args)} positional arguments"
    for ours, theirs in zip(map(ast.unparse, call.args), positional, strict=False):
        if ours not in ("_", theirs):
            return f"takes {theirs} where we expect {ours}"
    keywords = {str(keyword.arg) for keyword in call.keywords}
    if unknown := keywords - named:
        return f"does not take {', '.join(sorted(unknown))}"
    if lacking := required - keywords - set(positional[: len(call.args)]):
        return f"also requires {', '.join(sorted(lacking))}"
    return None
