"""Decides from a module's source whether importing it may change another module, as registering an accessor does."""

import sys
from collections.abc import Iterator
from functools import lru_cache
lazy import ast

# Of the standard library, only calls into these change what other code computes.
_STATEFUL_STANDARD_MODULES = frozenset({"codecs", "copyreg", "csv", "decimal", "locale", "mimetypes", "os", "sqlite3"})


@lru_cache(1024)
def has_import_effects(text: bytes) -> bool:
    """Return whether a top-level statement calls, assigns to, or decorates with something that `text` imports."""
    try:
        statements = list(_list_top_level_statements(ast.parse(text).body))
    except SyntaxError, ValueError:
        return False
    imported_names = {name for statement in statements for name in _list_stateful_imports(statement)}
    return any(
        _get_root_name(target) in imported_names for statement in statements for target in _list_targets(statement)
    )


def _list_top_level_statements(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for statement in body:
        yield statement
        is_main_guard = isinstance(statement, ast.If) and "__main__" in ast.unparse(statement.test)
        if isinstance(statement, ast.If | ast.Try | ast.With | ast.For) and not is_main_guard:
            yield from _list_top_level_statements([*statement.body, *getattr(statement, "orelse", ())])


def _list_stateful_imports(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.Import | ast.ImportFrom):
        for alias in statement.names:
            full_name = (
                alias.name if isinstance(statement, ast.Import) else "." * statement.level + (statement.module or "")
            )
            package_name = full_name.partition(".")[0]
            if package_name not in sys.stdlib_module_names or package_name in _STATEFUL_STANDARD_MODULES:
                yield alias.asname or alias.name.partition(".")[0]


def _list_targets(statement: ast.stmt) -> list[ast.expr]:
    match statement:
        case ast.Expr(ast.Call(function)):
            return [function]
        case ast.Assign(targets):
            return [target for target in targets if not isinstance(target, ast.Name)]
        case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
            return statement.decorator_list
    return []


def _get_root_name(expression: ast.expr) -> str | None:
    while isinstance(expression, ast.Attribute | ast.Subscript | ast.Call):
        expression = expression.func if isinstance(expression, ast.Call) else expression.value
    return expression.id if isinstance(expression, ast.Name) else None
