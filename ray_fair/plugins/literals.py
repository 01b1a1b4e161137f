"""Find the string literals of a user's code that may name an input."""

import ast
from collections.abc import Iterator

_WRITING_FUNCTIONS = frozenset(
    {"save", "savefig", "savetxt", "savez", "savez_compressed", "save_file"}
    | {"to_csv", "to_excel", "to_json", "to_parquet", "to_pickle"}
)
_MAIN_CONDITIONS = ("__name__ == '__main__'", "'__main__' == __name__")


def remove_main_blocks(tree: ast.AST) -> ast.AST:
    """Empty each `if __name__ == "__main__":` body of `tree` in place, and return `tree`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and ast.unparse(node.test) in _MAIN_CONDITIONS:
            node.body = [ast.Pass()]
    return tree


def list_strings(tree: ast.AST) -> Iterator[str]:
    """Yield the string literals of `tree`, except the direct arguments of writing calls."""
    written = {argument for node in ast.walk(tree) for argument in _get_written_arguments(node)}
    return filter(None, (_get_string(node) for node in ast.walk(tree) if node not in written))


def list_variable_names(tree: ast.AST) -> Iterator[str]:
    """Yield the environment variables that `tree` reads by a literal name."""
    return filter(None, map(_get_variable_name, ast.walk(tree)))


def _get_written_arguments(node: ast.AST) -> list[ast.expr]:
    if not isinstance(node, ast.Call):
        return []
    keywords = {keyword.arg: keyword.value for keyword in node.keywords}
    match node.func:
        case ast.Attribute(value=ast.Call(args=[path]), attr="write_text" | "write_bytes"):
            return [path]
        case ast.Name(id="open") | ast.Attribute(attr="open"):
            mode = node.args[1] if len(node.args) > 1 else keywords.get("mode")
            if mode and (_get_string(mode) or "").strip("bt") in ("w", "a", "x"):
                return [*node.args, *keywords.values()]
        case ast.Name(id=name) | ast.Attribute(attr=name) if name in _WRITING_FUNCTIONS:
            return [*node.args, *keywords.values()]
    return []


def _get_string(node: ast.AST) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


def _get_variable_name(node: ast.AST) -> str | None:
    """Return NAME if `node` is `getenv(NAME)`, `environ.get(NAME)`, `environ[NAME]` or similar."""
    suffixes: tuple[str, ...]
    match node:
        case ast.Call(func=accessor, args=[key, *_]):
            suffixes = ("getenv", "environ.get", "environ.setdefault")
        case ast.Subscript(value=accessor, slice=key, ctx=ast.Load()):
            suffixes = ("environ",)
        case ast.Compare(left=key, comparators=[accessor]):
            suffixes = ("environ",)
        case _:
            return None
    return _get_string(key) if ast.unparse(accessor).endswith(suffixes) else None
