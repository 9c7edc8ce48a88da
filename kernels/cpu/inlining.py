"""Helpers that exist only to be inlined. numba would optimize and assemble each by itself, which takes seconds."""

from types import SimpleNamespace

from numba import njit
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class _Unassembled(JITCodeLibrary):
    codegen = SimpleNamespace(set_env=lambda *_: None)  # there is no machine code that could hold an environment
    _optimize_functions = _optimize_final_module = lambda *_: None

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _HelperCompiler(Compiler):
    def define_pipelines(self) -> object:
        self.state.library = _Unassembled(self.state.targetctx.codegen(), self.state.func_id.func_qualname)
        return super().define_pipelines()


# Without reference counting, handing an array to a helper costs nothing.
_BARE = {"_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inline = njit(error_model="numpy", forceinline=True, pipeline_class=_HelperCompiler, **_BARE)
