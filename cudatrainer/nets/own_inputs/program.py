"""A user's function, with all of its file that it depends on. Only `load` runs that file."""

import ast
import hashlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from cudatrainer import bitboards
from cudatrainer.errors import TrainerError
from cudatrainer.support.text import printable, read_text

Bitboards: TypeAlias = tuple[int, ...]  # of one side's PNBRQK

MAX_SOURCE_BYTES, MAX_TABLE_ENTRIES = 1 << 20, 1 << 20
HELPERS = bitboards.popcount, bitboards.lowest_square, bitboards.squares
BUILT_INS = {"range", "min", "max", "abs", "int", "bool", "len", "divmod"}
STATEMENTS = ast.Assign, ast.AugAssign, ast.For, ast.While, ast.If, ast.Break, ast.Continue, ast.Return, ast.Pass
OPERATIONS = ast.BinOp, ast.BoolOp, ast.UnaryOp, ast.Compare, ast.IfExp, ast.Call, ast.Subscript
COMPILABLE = *STATEMENTS, *OPERATIONS, ast.Expr, ast.Yield, ast.YieldFrom, ast.Name, ast.Constant, ast.Tuple, ast.List


def as_int64(word: int) -> int:
    """The devices hold every integer so, a bitboard with h8 as a negative one."""
    return (word + 2**63) % 2**64 - 2**63


def explained(error: BaseException, path: Path) -> str:
    """An exception of the user's code, with its line."""
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
    line, text = (error.lineno, error.msg) if isinstance(error, SyntaxError) else (lines[-1] if lines else None, error)
    return f"{path}{f', line {line}' if line else ''}: {type(error).__name__}: {printable(str(text))}"


def _table_of(value: object) -> NDArray[np.int64] | None:
    """A single integer is a table without axes."""
    if not isinstance(value, int | np.integer | list | tuple | range | np.ndarray):
        return None
    entries = np.array(value, object)
    if not 0 < entries.size <= MAX_TABLE_ENTRIES or not all(isinstance(e, int | np.integer) for e in entries.flat):
        return None
    return np.array([as_int64(int(entry)) for entry in entries.flat], np.int64).reshape(entries.shape)


class Program:
    def __init__(self, path: Path, name: str, tree: ast.Module, namespace: dict[str, Any]) -> None:
        self.path, self.name, self._namespace = path, name, namespace
        self._defined = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
        self.functions: dict[str, ast.FunctionDef] = {}
        self.constants: dict[str, NDArray[np.int64]] = {}
        self.helpers: dict[str, str] = {}  # by the name under which the file has imported each
        if not self._is_own_function(name):
            raise TrainerError(f"{path} has no plain `def {name}`")
        self._take_function(name)
        if namespace[name].__code__.co_argcount != 2 or not self.yields(name):
            raise self.error(self.functions[name], f"{name} must take (own, enemy), and yield its rows")
        self.in_python: Callable[[Bitboards, Bitboards], Iterator[int]] = namespace[name]

    @classmethod
    def load(cls, path: Path, name: str) -> "Program":
        text, namespace = read_text(path, MAX_SOURCE_BYTES), {"__name__": path.stem, "__file__": str(path)}
        try:
            tree = ast.parse(text, str(path))
            exec(compile(tree, str(path), "exec"), namespace)
        except (Exception, SystemExit) as error:
            raise TrainerError(explained(error, path)) from None
        return cls(path, name, tree, namespace)

    def error(self, node: ast.stmt | ast.expr, problem: str) -> TrainerError:
        return TrainerError(f"{self.path}, line {node.lineno}: {problem}")

    def yields(self, name: str) -> bool:
        return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in ast.walk(self.functions[name]))

    def _is_own_function(self, name: str) -> bool:
        value, node = self._namespace.get(name), self._defined.get(name)
        return isinstance(value, FunctionType) and node is not None and value.__code__.co_firstlineno == node.lineno

    def _take_function(self, name: str) -> None:
        """Without its docstring and annotations, which change nothing."""
        self.functions[name] = function = self._defined[name]
        function.body = function.body[ast.get_docstring(function) is not None :] or [ast.Pass()]
        function.returns, parameters = None, function.args
        if parameters.defaults or parameters.posonlyargs or parameters.kwonlyargs or parameters.vararg:
            raise self.error(function, f"{name} can be compiled only with plain parameters")
        for parameter in parameters.args:
            parameter.annotation = None
        local_names = self._namespace[name].__code__.co_varnames
        for node in (node for statement in function.body for node in ast.walk(statement)):
            is_no_integer = isinstance(node, ast.Constant) and not isinstance(node.value, int)
            if isinstance(node, ast.stmt | ast.expr) and (is_no_integer or not isinstance(node, COMPILABLE)):
                text = printable(ast.unparse(node).splitlines()[0])
                raise self.error(node, f"`{text}` cannot be compiled; only integers, tuples, if, for and while can")
            if isinstance(node, ast.Name) and node.id not in local_names:
                self._take_global(node)

    def _take_global(self, use: ast.Name) -> None:
        name, value = use.id, self._namespace.get(use.id)
        if name in self.functions or name in self.constants or (name in BUILT_INS and name not in self._namespace):
            return
        if self._is_own_function(name):
            self._take_function(name)
        elif isinstance(value, FunctionType) and value in HELPERS:
            self.helpers[name] = value.__name__
        elif (table := _table_of(value)) is not None:
            self.constants[name] = table
        else:
            raise self.error(
                use,
                f"`{name}` cannot be compiled: it is no integer, table of integers, function of this file or of "
                f"cudatrainer.bitboards, nor {', '.join(sorted(BUILT_INS))}",
            )

    @property
    def hash(self) -> str:
        """Comments, the layout and the rest of the file do not count."""
        functions = [ast.unparse(self.functions[name]) for name in sorted(self.functions)]
        constants = [(name, self.constants[name].tolist()) for name in sorted(self.constants)]
        facts = self.name, functions, constants, sorted(self.helpers.items())
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
