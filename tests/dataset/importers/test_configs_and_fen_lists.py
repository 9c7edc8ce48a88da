"""The other text that people write for the trainer gets the same care as its data."""

import pytest

from cudatrainer.board.fen import read_fen_list
from cudatrainer.errors import TrainerError
from cudatrainer.settings import read_config

FENS = ["r3k2r/8/8/3pP3/8/8/8/R3K2R w - d6 3 40", "4k3/8/8/8/8/8/4P3/4K3 b - -"]
CONFIG = "LR: 1e-3\ndata:\n  - /first\n  - second\n"


def saved(folder, text, encoding="utf-8"):
    (folder / "file").write_bytes(text.encode(encoding))
    return folder / "file"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("text", [CONFIG, CONFIG.replace("\n", " \r\n\r\n"), CONFIG.replace(" ", "\xa0").rstrip()])
def test_a_config_as_people_save_it(tmp_path, text, encoding):
    assert read_config(saved(tmp_path, text, encoding)) == {"LR": "1e-3", "data": ["/first", "second"]}


def test_a_path_keeps_its_no_break_space(tmp_path):
    assert read_config(saved(tmp_path, "name:\xa0my\xa0run\xa0")) == {"name": "my\xa0run"}


@pytest.mark.parametrize(("text", "cause"), [(" \n", "empty"), ("seed: 1\nLR:\n", "line 2: LR")])
def test_a_config_that_has_lost_something_is_refused(tmp_path, text, cause):
    with pytest.raises(TrainerError, match=cause):
        read_config(saved(tmp_path, text))


@pytest.mark.parametrize(
    "layout",
    [
        "{}\r\n\r\n  {}  ",
        "# from 1/2/2026\n{}\n\ufeff{}\n",
        'Report\nsep=,\nid,date,FEN\n1,1/2/2026,"{}"\n,,\n2,,{},1/2-1/2\n',
        "```\nposition\teval\n{}\t5\n{} | 7 | 1.0\n```\n",
    ],
)
@pytest.mark.parametrize("dash", ["-", "\u2013"])
def test_a_fen_list_as_people_save_it(tmp_path, layout, dash):
    assert read_fen_list(saved(tmp_path, layout.format(*FENS).replace("-", dash), "utf-16")) == FENS


@pytest.mark.parametrize(
    ("text", "cause"),
    [("", "no FENs"), ("fen\n", "no FENs"), (f"oops\n{FENS[0]}", "line 1: 'oops'"), (f"{FENS[0]}\nfen", "line 2: ")],
)
def test_a_bad_fen_list_is_refused(tmp_path, text, cause):
    with pytest.raises(TrainerError, match=cause):
        read_fen_list(saved(tmp_path, text))
