"""The compile cache never serves stale code, and a damaged one costs only the time to compile."""

import ast

import pytest

from cudatrainer.support import compile_cache
from tests.support import ROOT

# Where each part's compiled functions begin.
ENTRIES = {
    "cuda": [path for path in (ROOT / "kernels").rglob("*.py") if "@kernel(" in path.read_text()],
    "cpu": [path for path in (ROOT / "kernels").rglob("*.py") if "@kernel\n" in path.read_text()],
    "dataset": [path for path in (ROOT / "cudatrainer").rglob("*.py") if "@compiled" in path.read_text()],
}


def imported_by(paths):
    """All the files of kernels, boards and data that these import, however indirectly."""
    found, waiting = set(), list(paths)
    while waiting:
        for node in ast.walk(ast.parse(waiting.pop().read_text())):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                if node.module.startswith(("kernels", "cudatrainer.board", "cudatrainer.dataset")):
                    module = ROOT / node.module.replace(".", "/")
                    new = {each for each in (module / f"{alias.name}.py", module.with_suffix(".py")) if each.exists()}
                    waiting += new - found
                    found |= new
    return found


@pytest.mark.parametrize("part", ENTRIES)
def test_editing_any_source_of_compiled_code_changes_the_cache_folder(monkeypatch, tmp_path, part):
    monkeypatch.setenv("CUDATRAINER_CACHE", str(tmp_path))
    folder_of, read, edited = compile_cache.cache_folder.__wrapped__, type(ROOT).read_bytes, [None]
    monkeypatch.setattr(type(ROOT), "read_bytes", lambda path: read(path) + (b"#" if path == edited[0] else b""))
    before, sources = folder_of(part), imported_by(ENTRIES[part])
    assert len(sources) > 10
    for edited[0] in sorted(sources):
        assert folder_of(part) != before, edited


def tripled(number):
    return 3 * number


def flipped(content):
    return content[: len(content) // 2] + bytes([content[len(content) // 2] ^ 1]) + content[len(content) // 2 + 1 :]


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
@pytest.mark.parametrize("damage", [lambda c: b"", lambda c: c[: len(c) // 2], lambda c: bytes(len(c)), flipped])
def test_it_is_compiled_again_and_mended(tmp_path, monkeypatch, suffix, damage):
    monkeypatch.setattr(compile_cache, "cache_folder", lambda part: tmp_path)

    def hits():
        function = compile_cache.compiled(tripled)
        assert function(2) == 6
        return sum(function.stats.cache_hits.values())

    assert (hits(), hits()) == (0, 1)
    (path,) = tmp_path.rglob(f"*.{suffix}")
    path.write_bytes(damage(path.read_bytes()))
    assert hits() == 0 or (damage, suffix) == (flipped, "nbi")  # that bit may be one that nothing reads
    assert hits() == 1
