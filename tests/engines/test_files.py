"""The kinds of file that engines have: their sizes, their headers and their compression."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
import yaml

from cudatrainer.errors import TrainerError
from cudatrainer.formats import leb128
from cudatrainer.formats.net_files import read_net, write_net
from cudatrainer.nets.containers.sizes import file_size
from cudatrainer.nets.definition import parse_definition
from cudatrainer.nets.likeness import have_one_file
from tests.engines.formula_nets import FILES, architecture_of, formula_net
from tests.formats.compiled_header import built, outputs_of
from tests.own_architectures import with_changes
from tests.support import eval_net, succeed

xopen = pytest.importorskip("xopen", reason="xopen is not installed").xopen


def test_there_are_fifteen_engines_and_bullets_example():
    assert len(FILES) == 16 and architecture_of("bullet-advanced") == architecture_of("pawnocchio")


def test_the_engines_that_were_only_read_get_the_size_of_their_structs():
    """`golden/engines/` has the others' sizes."""
    hobbes = 2 * 16 * 768 * 768 + 60144 * 768 + 2 * 768 + 768 * 8 * 16 + 4 * 8 * (16 + 32 * 32 + 32 + 32 + 1)
    viridithas = 64368 * 1024 + 2 * 704 * 1024 * 16 + 2 * 1024 + 1024 * 8 * 32 + 4 * 8 * (32 + 32 * 64 + 64 + 32 + 1)
    assert file_size(architecture_of("hobbes")) == hobbes + -hobbes % 64
    assert file_size(architecture_of("viridithas")) == viridithas


@pytest.mark.parametrize("engine", FILES)
def test_a_net_is_read_at_its_own_width_and_written_back_byte_for_byte(tmp_path, engine):
    write_net(first := tmp_path / "first", net := formula_net(engine, 24))
    found = read_net(first, architecture_of(engine))
    write_net(second := tmp_path / "second", found)
    assert found.architecture.width == 24 and have_one_file(net, found) and first.read_bytes() == second.read_bytes()


@pytest.mark.parametrize("engine", ["horsie", "viridithas", "plentychess", "stormphrax"])
def test_zstd_is_read_whether_or_not_the_engine_takes_it(tmp_path, engine):
    write_net(path := tmp_path / "net", net := formula_net(engine, 8))
    assert path.read_bytes().startswith(b"\x28\xb5\x2f\xfd") == (engine == "viridithas")
    with xopen(path, "rb", threads=0) as file:
        (tmp_path / "plain").write_bytes(plain := file.read())
    with xopen(tmp_path / "net.zst", "wb", threads=0) as file:
        file.write(plain)
    assert all(have_one_file(net, read_net(tmp_path / name, net.architecture)) for name in ("plain", "net.zst"))


def changed_byte(place, value):
    return lambda content: content[:place] + bytes([value]) + content[place + 1 :]


@pytest.mark.parametrize(
    ("engine", "damage", "facts"),
    [
        ("viridithas", lambda content: content[:-9], "cut short or damaged"),
        ("viridithas", lambda content: content[:4], "cut short or damaged"),
        ("plentychess", lambda content: content[:-9], "has no net of .* values in LEB128; width 8 has"),
        ("plentychess", lambda content: content + b"\x80", "too many values"),
        ("plentychess", lambda content: b"\xff\xff\xff" + content, "does not fit int16"),
        ("plentychess", lambda content: b"", "truncated"),
        ("stormphrax", changed_byte(6, 15), "at byte 4 its header has 01 00 0f 00, where `u16 1 14` gives 01 00 0e 00"),
        ("stormphrax", changed_byte(11, 16), "`u16 width` gives 08 00"),
        ("stormphrax", lambda content: content[:-4], "truncated"),
        ("halogen", changed_byte((2 * 8 * 768 + 79856 + 2) * 8 + 1, 1), "L1 weights do not fit int8"),
    ],
)
def test_a_damaged_file_is_refused(tmp_path, engine, damage, facts):
    write_net(path := tmp_path / "net", net := formula_net(engine, 8))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(TrainerError, match=facts):
        read_net(path, net.architecture)


def test_zstd_is_not_unpacked_beyond_the_widest_net(tmp_path):
    simple = parse_definition(with_changes(FILES["clover"].read_text(), kingMap="none", FT__factorizer="none"), "")
    with xopen(tmp_path / "zeros.zst", "wb", threads=0) as file:
        file.write(bytes(1 << 25))
    with pytest.raises(TrainerError, match="more than any net"):
        read_net(tmp_path / "zeros.zst", simple)


def test_a_nets_name_is_its_own(tmp_path):
    net = formula_net("stormphrax", 8)
    for given, stored in ((None, b"cudatrainer"), (b"", b""), (b"x" * 60, b"x" * 48)):
        write_net(tmp_path / "net", replace(net, description=given))
        assert read_net(tmp_path / "net", net.architecture).description == stored


def test_a_float_in_leb128_is_its_bits_without_a_sign():
    floats, found = np.array([0, 1e-45, 1, -2], np.float32), np.empty(4, np.float32)
    content = bytes(leb128.encoded(floats))
    assert content.hex(" ") == "00 01 80 80 80 fc 03 80 80 80 80 0c"
    leb128.decode_into(content, [found])
    assert found.tolist() == floats.tolist()


@pytest.mark.skipif(not shutil.which("g++"), reason="it needs g++")
@pytest.mark.parametrize("engine", ["viridithas", "hobbes"])
def test_the_c_header_of_an_engine_that_was_only_read_gives_eval_nets_integers(tmp_path, engine):
    write_net(path := tmp_path / "net", formula_net(engine, 32))
    succeed("exportInference", tmp_path / "nnue.h", "--arch", FILES[engine], "--accumulatorSize", 32)
    assert ("zstd -d" in (tmp_path / "nnue.h").read_text()) == (engine == "viridithas")
    with xopen(path, "rb", threads=0) as file:
        (tmp_path / "plain").write_bytes(file.read())
    expected = eval_net(path, "--arch", FILES[engine])
    lines = outputs_of(built(tmp_path), tmp_path / "plain", (row["fen"] for row in expected))
    assert [line[:2] for line in lines] == [[row["raw"], row["eval"]] for row in expected]


@pytest.mark.parametrize(
    ("engine", "changes", "facts"),
    [
        ("stormphrax", {"file__header": ["u8 256"]}, "file.header: expected a whole number from 0 to 255"),
        ("stormphrax", {"file__header": ["u8 width"]}, "in 16 bits or more `width`"),
        ("stormphrax", {"file__header": ["CBNF"]}, "such as `text CBNF`"),
        ("stormphrax", {"file__header": []}, "such as `text CBNF`"),
        ("stormphrax", {"file__compression": "leb128"}, "file.header: .* only `none`"),
        ("stormphrax", {"kingMap": [0] * 16 + [1] * 16}, "FT.rows: .* two by two"),
        ("viridithas", {"file__header": 15}, "file.compression: this kind of `header` has none"),
        ("viridithas", {"file__compression": "gzip"}, "leb128 or zstd"),
        ("plentychess", {"file__alignment": 64}, "file.alignment: .* only 1"),
        ("halogen", {"TI__order": "by-piece"}, "by-victim or by-square"),
        ("halogen", {"L1__weights__storedAs": "int8"}, "int16 or int32"),
        ("halogen", {"L2__weights__storedAs": "int32"}, "no integer is wider than float32"),
    ],
)
def test_a_key_that_cannot_work_is_refused(engine, changes, facts):
    with pytest.raises(TrainerError, match=facts):
        parse_definition(with_changes(FILES[engine].read_text(), **changes), engine)


@pytest.mark.parametrize("engine", FILES)
def test_print_arch_gives_the_same_architecture(engine):
    printed = succeed("printArch", FILES[engine])
    assert parse_definition(printed, engine) == architecture_of(engine) and "width" in yaml.safe_load(printed)
