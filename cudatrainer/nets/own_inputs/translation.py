"""Rewrites a user's functions for a device, which has no generators, no integers beyond 64 bits and no exceptions.

yield row                  _list = _put(_list, row)
for s in squares(b)        a loop that takes the lowest square off until none is left
a >> n, a << n             as on unsigned words
TABLE[i][j], tuple[i]      every index is kept within its bounds. A table lies among the input sets' index tables
"""

import ast
import copy
import itertools
import math
from collections.abc import Callable
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from cudatrainer.nets.own_inputs.program import Program, as_int64
from kernels.inputs.listing import i64
from kernels.spec import Toolkit

u64 = cast(type[int], np.uint64)
SHIFTS = {ast.RShift: "_right", ast.LShift: "_left"}
LONGEST_TUPLE = 64


class _Filling(ast.NodeTransformer):
    def __init__(self, parts: dict[str, ast.AST]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return copy.deepcopy(self._parts.get(node.id, node))


def _code(template: str, place: ast.stmt | ast.expr, **parts: ast.AST) -> Any:
    """The template's first statement, with the parts filled in by name, and with the line of the user's code."""
    statement = ast.parse(template).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return _Filling(parts).visit(statement)


class _Rewriting(ast.NodeTransformer):
    def __init__(self, program: Program, table_starts: dict[str, int]) -> None:
        self._program, self._table_starts, self._loops = program, table_starts, itertools.count()
        self._yields, self._local_names = False, set[str]()

    def _global_name(self, node: ast.expr) -> str:
        return node.id if isinstance(node, ast.Name) and node.id not in self._local_names else ""

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        stored = (each.id for each in ast.walk(node) if isinstance(each, ast.Name) and isinstance(each.ctx, ast.Store))
        self._yields, self._local_names = self._program.yields(node.name), {*stored, *(a.arg for a in node.args.args)}
        self.generic_visit(node)
        node.args.args[:0] = map(ast.arg, ("_tables", "_list")[: 1 + self._yields])
        node.body += [_code("return _list", node)] * self._yields
        return node

    def visit_Return(self, node: ast.Return) -> Any:
        return _code("return _list", node) if self._yields else self.generic_visit(node)

    def visit_Expr(self, node: ast.Expr) -> Any:
        if isinstance(node.value, ast.Yield) and node.value.value:
            return _code("_list = _put(_list, _i64(ROW))", node, ROW=self.visit(node.value.value))
        if not isinstance(node.value, ast.YieldFrom) or not isinstance(call := node.value.value, ast.Call):
            return self.generic_visit(node)
        if (name := self._global_name(call.func)) not in self._program.functions or not self._program.yields(name):
            raise self._program.error(node, "`yield from` can be compiled only before a generator of this file")
        self.generic_visit(call)
        call.args[:0] = (_code(name, node).value for name in ("_tables", "_list"))
        return _code("_list = CALL", node, CALL=call)

    def visit_Yield(self, node: ast.Yield | ast.YieldFrom) -> ast.AST:
        raise self._program.error(node, "only `yield ROW` and `yield from FUNCTION(...)` can be compiled")

    visit_YieldFrom = visit_Yield

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = self._global_name(node.func)
        is_own = name in self._program.functions
        if self._program.yields(name) if is_own else self._program.helpers.get(name) == "squares":
            place = "after `yield from`" if is_own else "as what a `for` goes through"
            raise self._program.error(node, f"{name}(...) can be compiled only {place}")
        self.generic_visit(node)
        node.args[:0] = [_code("_tables", node).value] * is_own
        return node

    def visit_For(self, node: ast.For) -> Any:
        call = node.iter
        if not isinstance(call, ast.Call) or self._program.helpers.get(self._global_name(call.func)) != "squares":
            return self.generic_visit(node)
        if len(call.args) != 1:
            raise self._program.error(node, "squares takes one bitboard")
        node.iter, left = call.args[0], f"_left{next(self._loops)}"
        self.generic_visit(node)
        loop = _code(f"while {left}: SQUARE, {left} = _lowest({left}), {left} & {left} - 1", node, SQUARE=node.target)
        loop.body, loop.orelse = loop.body + node.body, node.orelse
        return [_code(f"{left} = _i64(BITBOARD)", node, BITBOARD=node.iter), loop]

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        self.generic_visit(node)
        shift = SHIFTS.get(type(node.op))
        return _code(f"{shift}(WORD, BITS)", node, WORD=node.left, BITS=node.right).value if shift else node

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            raise self._program.error(node, "only a variable can be changed")
        operation = ast.copy_location(ast.BinOp(_code(node.target.id, node).value, node.op, node.value), node)
        return _code(f"{node.target.id} = VALUE", node, VALUE=self.visit(operation))

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        node.value = node.value if isinstance(node.value, bool) else as_int64(cast(int, node.value))
        return node

    def visit_List(self, node: ast.List) -> ast.AST:
        return ast.copy_location(ast.Tuple(list(map(self.visit, node.elts)), node.ctx), node)

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if not isinstance(node.ctx, ast.Load):
            raise self._program.error(node, "only a variable can be changed")
        indices, whole = list[ast.expr](), cast(ast.expr, node)
        while isinstance(whole, ast.Subscript):
            indices[:0], whole = whole.slice.elts if isinstance(whole.slice, ast.Tuple) else [whole.slice], whole.value
        if (name := self._global_name(whole)) not in self._table_starts:
            self.generic_visit(node)
            return _code("ALL[_within(INDEX, _len(ALL))]", node, ALL=node.value, INDEX=node.slice).value
        if len(indices) != len(shape := self._program.constants[name].shape):
            raise self._program.error(node, f"{name} can be compiled only with all its {len(shape)} indices")
        terms = (f"_within(INDEX{axis}, {size}) * {math.prod(shape[axis + 1 :])}" for axis, size in enumerate(shape))
        parts = {f"INDEX{axis}": self.visit(index) for axis, index in enumerate(indices)}
        return _code(f"_tables[{self._table_starts[name]} + {' + '.join(terms)}]", node, **parts).value


def tables_of(program: Program) -> dict[str, NDArray[np.int64]]:
    return {name: table for name, table in sorted(program.constants.items()) if table.ndim}


def rewritten(program: Program, at: int) -> ast.Module:
    """The program's tables begin among the index tables at `at`."""
    tables = tables_of(program)
    starts = dict(zip(tables, itertools.accumulate((each.size for each in tables.values()), initial=at), strict=False))
    functions = [_Rewriting(program, starts).visit(copy.deepcopy(each)) for each in program.functions.values()]
    return ast.fix_missing_locations(ast.Module(functions, []))


def _as_tuples(values: Any) -> Any:
    return tuple(map(_as_tuples, values)) if isinstance(values, list) else values


def compiled_for(device: Toolkit, program: Program, at: int, put: Callable[..., Any]) -> Callable[..., Any]:
    """Gives `function(tables, list, own, enemy)`. It returns the list, which only `put(list, row)` looks into."""
    jit, count = device.jit, device.popcount
    helpers = {
        "popcount": jit(lambda word: i64(count(i64(word)))),
        "lowest_square": jit(lambda word: i64(count(i64((word - 1) & ~word)))),
    }
    namespace = {
        **{name: _as_tuples(each.tolist()) for name, each in program.constants.items() if each.size <= LONGEST_TUPLE},
        **{name: helpers.get(helper) for name, helper in program.helpers.items()},
        **{"_put": put, "_i64": i64, "_len": len, "_lowest": helpers["lowest_square"]},
        "_right": jit(lambda word, bits: i64(u64(i64(word)) >> u64(bits)) if bits < 64 else 0),
        "_left": jit(lambda word, bits: i64(word) << i64(bits) if bits < 64 else 0),
        "_within": jit(lambda index, size: min(max(i64(index) + size * (index < 0), 0), size - 1)),
    }
    exec(compile(rewritten(program, at), str(program.path), "exec"), namespace)
    namespace.update({name: jit(namespace[name]) for name in program.functions})
    return cast(Callable[..., Any], namespace[program.name])
