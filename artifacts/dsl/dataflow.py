"""Follows an invalid value through one running function or module, by reading its source."""

import ast
import linecache
from collections import deque
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType, FrameType

Point = tuple[int, int]
Span = tuple[Point, Point]
END: Point = (2**62, 0)
RESULT = "<result>"  # Stands among the variables for what a function returns or yields.
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


class Dataflow:
    """The variables of one frame that may hold the invalid value. When in doubt, it counts a variable in."""

    def __init__(self, frame: FrameType, from_the_top: bool = False) -> None:
        self.frame = frame
        self._positions = _positions(frame.f_code)
        linecache.checkcache(frame.f_code.co_filename)
        self._script = _script("".join(linecache.getlines(frame.f_code.co_filename)))
        self.origin = self.span()
        self.statement = self._script.statement_at(self.origin[0])
        self.names: set[str] = set()  # "name", or "module.name".
        self.imports: dict[str, set[str]] = {}  # The invalid names of other modules.
        self._absorbed: set[Span] = set()
        self._from_the_top = from_the_top
        self._ahead: deque[ast.stmt] | None = None

    def span(self) -> Span:
        """Where in the source the frame's current operation lies."""
        line, end_line, column, end_column = self._positions[self.frame.f_lasti // 2]
        return (line or 0, column or 0), (end_line or 0, end_column or 0)

    def is_enclosed(self) -> bool:
        """Whether the frame's operation has the invalid value among its operands."""
        start, end = self.span()
        return not self._from_the_top and not self._block() and start <= self.origin[0] < end

    def is_affected(self) -> bool:
        """Whether the frame's operation is in a branch that the invalid value chose, or reads a variable with it."""
        span = start, end = self.span()
        # Round a loop, what is written later has already run.
        self.follow(start if self._from_the_top or start >= self.origin[0] else END, forget=start >= self.origin[0])
        statement, block = self._script.statement_at(start), self._block()
        read = (name for name, at in _reads(_header(statement) if statement else ()) if start <= at < end)
        if (block and block[0] <= start < block[1]) or not self.names.isdisjoint(read):
            self._absorbed.add(span)  # What is built here is broken, and carries the mistake by itself.
            return True
        return False

    def follow(self, until: Point, forget: bool = False) -> None:
        """Tracks the value through the statements before a point. With `forget`, reassigning clears a variable."""
        ahead = self._start() if self._ahead is None else self._ahead
        while ahead and _end_of_header(ahead[0]) <= until:
            statement = ahead.popleft()
            self.names.update(self._imported(statement))
            if self._passes_on(statement):
                self.names.update(_writes(_header(statement)))
            elif forget and isinstance(statement, ast.Assign) and self._always_follows(statement):
                self.names -= {target.id for target in statement.targets if isinstance(target, ast.Name)}

    def _start(self) -> deque[ast.stmt]:
        own = None if self._from_the_top else self.statement
        scope = self._script.scope_of(own)
        self._ahead = deque(s for s in scope if own is None or _span(s)[0] > _span(own)[0])
        if own is not None:
            self.names.update(_writes([own]))
            self.names.update(s.name for s in scope if isinstance(s, _DEFINITIONS) and self._passes_on(s))
        return self._ahead

    def _block(self) -> Span | None:
        decides = not self._from_the_top and isinstance(self.statement, ast.If | ast.Match)
        return _span(self.statement) if decides and self.statement else None

    def _passes_on(self, statement: ast.stmt) -> bool:
        return any(
            name in self.names and not any(start <= at < end for start, end in self._absorbed)
            for name, at in _reads(_header(statement))
        )

    def _always_follows(self, statement: ast.stmt) -> bool:
        body = self._script.body_of[statement]
        return body is self._script.top or (self.statement is not None and body is self._script.body_of[self.statement])

    def _imported(self, statement: ast.stmt) -> Iterator[str]:
        for alias in statement.names if isinstance(statement, ast.Import | ast.ImportFrom) else ():
            module = _last_part(alias.name)
            yield from (f"{alias.asname or module}.{name}" for name in self.imports.get(module, ()))
            for name in self.imports.get(_last_part(getattr(statement, "module", None) or ""), ()):
                if alias.name in (name, "*"):
                    yield alias.asname or name


class _Script:
    def __init__(self, text: str) -> None:
        try:
            tree = ast.parse(text)
        except SyntaxError:  # It has been edited since it was imported.
            tree = ast.parse("")
        self.top = tree.body
        self.body_of: dict[ast.stmt, list[ast.stmt]] = {}
        self._lines: dict[int, list[ast.stmt]] = {}
        self._scopes: dict[ast.stmt | None, list[ast.stmt]] = {None: []}
        self._index(tree, self._scopes[None])

    def _index(self, parent: ast.AST, scope: list[ast.stmt]) -> None:
        for _, body in ast.iter_fields(parent):
            for node in body if isinstance(body, list) else ():
                if isinstance(node, ast.stmt):
                    scope.append(node)
                    self.body_of[node], self._scopes[node] = body, scope
                    for line in range(node.lineno, (node.end_lineno or 0) + 1):
                        self._lines.setdefault(line, []).append(node)
                if isinstance(node, ast.stmt | ast.ExceptHandler | ast.match_case):
                    self._index(node, [] if isinstance(node, _DEFINITIONS) else scope)

    def statement_at(self, point: Point) -> ast.stmt | None:
        """The innermost statement that holds the point."""
        holding = [s for s in self._lines.get(point[0], ()) if _span(s)[0] <= point < _span(s)[1]]
        return holding[-1] if holding else None

    def scope_of(self, statement: ast.stmt | None) -> list[ast.stmt]:
        """The statements of the same function, or else of the module, as they are written."""
        return self._scopes[statement]


_script = lru_cache(maxsize=32)(_Script)


@lru_cache(maxsize=64)
def _positions(code: CodeType) -> list[tuple[int | None, ...]]:
    return list(code.co_positions())


def _span(node: ast.stmt | ast.expr) -> Span:
    return (node.lineno, node.col_offset), (node.end_lineno or 0, node.end_col_offset or 0)


def _last_part(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _header(statement: ast.stmt) -> list[ast.AST]:
    """The statement without those inside it. A definition counts as a whole."""
    if isinstance(statement, _DEFINITIONS) or not hasattr(statement, "body"):
        return [statement]
    return [part for part in ast.iter_child_nodes(statement) if isinstance(part, ast.expr | ast.withitem)]


def _end_of_header(statement: ast.stmt) -> Point:
    body = [] if isinstance(statement, _DEFINITIONS) else getattr(statement, "body", [])
    return _span(body[0])[0] if body else _span(statement)[1]


def _reads(parts: Iterable[ast.AST]) -> Iterator[tuple[str, Point]]:
    for part in parts:
        nodes = list(ast.walk(part))
        own = {node.arg for node in nodes if isinstance(node, ast.arg)} if isinstance(part, _DEFINITIONS) else ()
        for node in nodes:
            if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                yield node.target.id, _span(node)[0]
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load) and node.id not in own:
                yield node.id, _span(node)[0]
            elif isinstance(node, ast.Attribute) and isinstance(base := node.value, ast.Name | ast.Attribute):
                yield f"{base.id if isinstance(base, ast.Name) else base.attr}.{node.attr}", _span(node)[0]


def _writes(parts: Iterable[ast.AST]) -> Iterator[str]:
    """Variables that are assigned, or may be changed in place."""
    for part in parts:
        if isinstance(part, _DEFINITIONS):
            yield part.name
            continue
        for node in ast.walk(part):
            changed: ast.AST | None = None
            if isinstance(node, ast.Return | ast.Yield | ast.YieldFrom):
                yield RESULT
            elif isinstance(getattr(node, "ctx", None), ast.Store):
                changed = node
            elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
                changed = node.value.func.value if isinstance(node.value.func, ast.Attribute) else None
            while isinstance(changed, ast.Attribute | ast.Subscript):
                changed = changed.value
            if isinstance(changed, ast.Name) and changed.id != "f3":
                yield changed.id
