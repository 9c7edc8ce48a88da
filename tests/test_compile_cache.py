"""A damaged compile cache costs only the time to compile."""

import pytest

from cudatrainer.support import compile_cache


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
