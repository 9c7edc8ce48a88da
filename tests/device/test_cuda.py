"""Choosing a device, and the drivers and cards that cannot be used."""

import pytest

from cudatrainer import device
from cudatrainer.diagnostics import versions
from tests.support import assert_refused, command, in_a_process, read_table, results, train, train_arguments


def test_without_a_driver_auto_takes_the_cpu_and_cuda_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "_has_nvidia_driver", lambda: False)
    assert "no NVIDIA driver was found" in train(tmp_path / "run", device="auto", iterations=0).out
    assert_refused(command(*train_arguments(tmp_path / "other", device="cuda")), "no NVIDIA driver")


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("variable", "value", "choice", "words"),
    [
        ("EMULATOR_DEVICES", 0, "auto", ["CUDA is unusable", "nvidia-smi", "--device cpu"]),
        ("EMULATOR_DEVICES", 2, "cuda:2", ["no device 2"]),
        ("EMULATOR_SM", 70, "auto", ["sm_70", "sm_75 or later"]),
        ("EMULATOR_DRIVER", 11080, "auto", ["CUDA 11.8", "update"]),
        ("EMULATOR_MEGABYTES", 10, "cuda", ["too little device memory", "10 MB"]),
    ],
)
def test_an_unusable_card_is_an_error(monkeypatch, tmp_path, variable, value, choice, words):
    monkeypatch.setenv(variable, str(value))
    assert_refused(command(*train_arguments(tmp_path / "run", device=choice)), *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.cuda
def test_a_full_width_run_matches_the_cpu(tmp_path):
    flags = {"accumulatorSize": None, "batchSize": 512, "positionsPerIteration": 512, "iterations": 3, "LR": 1e-4}
    process = in_a_process(*train_arguments(tmp_path / "cuda", **flags, device="auto"))
    out, err = process.communicate()
    assert process.returncode == 0 and "Device: cuda:0" in out, err
    train(tmp_path / "cpu", **flags)
    assert [path.name[4:] for path in sorted((tmp_path / "cuda").iterdir())] == [
        path.name[3:] for path in sorted((tmp_path / "cpu").iterdir())
    ]
    for on_cuda, on_cpu in zip(results(tmp_path / "cuda")[:2], results(tmp_path / "cpu")[:2], strict=True):
        for found, expected in zip(on_cuda, on_cpu, strict=True):
            assert found.pop("layer", None) == expected.pop("layer", None)
            assert list(map(float, found.values())) == pytest.approx(list(map(float, expected.values())), 1e-4, 1e-6)
    evals = [[int(r["eval"]) for r in read_table(tmp_path / n / f"{n}-test-positions.tsv")] for n in ("cuda", "cpu")]
    assert evals[0] == pytest.approx(evals[1], abs=1)


def test_self_test(device_name):
    outcome = command("selfTest", "--device", device_name, "--accumulatorSize", 32, "--batchSize", 300)
    assert outcome.status == 0 and outcome.out.endswith("All 24 checks passed\n")


def test_self_test_gives_a_remedy_for_each_mismatch(monkeypatch):
    found = {"numba": "0.68.1", "numpy": "2.5.0", "cuda-bindings": "13.0.1", "nvidia-nvvm": "13.0.88"}
    monkeypatch.setattr(versions, "installed", found.get)
    monkeypatch.setattr(versions, "_driver_version", lambda: (12, 4))
    remedies = {finding.name: finding.remedy for finding in versions.findings()}
    assert (remedies["numba"], remedies["numpy"]) == ("", "pip install 'numpy>=2.0,<2.5'")
    assert "cu12" in remedies["cuda-bindings"] and "cu12" in remedies["nvidia-nvvm"]
