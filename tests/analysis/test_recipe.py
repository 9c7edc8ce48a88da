from cudatrainer.settings import Settings, read_config
from tests.analysis.folders import section
from tests.support import ROOT, SAMPLE, command, train

CONFIGS = ROOT / "data" / "configs"


def test_the_configs_hold_the_published_settings():
    first, second = (Settings.from_flags(read_config(CONFIGS / f"stage{stage}.yaml")) for stage in (1, 2))
    published = {"lr": 1e-3, "start_lambda": 0.9, "end_lambda": 0.5, "training_length": 160, "bucket_leak": 0.5}
    assert first == Settings(name="stage1", stop_at="160B", **published)
    assert second == Settings(name="stage2", stop_at="150B", net="stage1/stage1.pnn", bucket_leak=0.5)


def test_the_recipe_from_end_to_end(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for stage in ("stage1", "stage2"):
        train(stage, config=CONFIGS / f"{stage}.yaml", LR=None, stopAt=6144, threads=1)
    comparison = command("compareRuns", "stage1", "stage2")
    assert ["net", "none", "stage1/stage1.pnn"] in section(comparison.out, "Settings")
    assert "validation sets" not in comparison.err
    assert command("permuteNet", "--net", "stage2/stage2.pnn", "--maxPositions", "2K", SAMPLE).status == 0
    fen = "8/8/k1K5/3Q4/8/8/4q2q/8 w"
    before, after = (command("evalNet", "--net", f"stage2/stage2{end}.pnn", fen) for end in ("", "-permuted"))
    assert before == after and before.status == 0
