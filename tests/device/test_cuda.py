"""Choosing a device, and the drivers and cards that cannot be used."""

import re

import pytest
from packaging.version import Version

from cudatrainer import device
from cudatrainer.device import toolkit
from cudatrainer.device.toolkit import Toolkit
from cudatrainer.diagnostics import versions
from cudatrainer.errors import TrainerError
from tests.support import assert_refused, command, in_a_process, read_table, results, train, train_arguments


def test_without_a_driver_auto_takes_the_cpu_and_cuda_is_refused(monkeypatch, tmp_path):
    monkeypatch.setattr(device, "has_nvidia_driver", lambda: False)
    assert "Device: cpu" in train(tmp_path / "run", device="auto", iterations=0).out
    assert_refused(command(*train_arguments(tmp_path / "other", device="cuda")), "--device cuda", "driver")


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("variable", "value", "choice", "words"),
    [
        ("EMULATOR_DEVICES", 0, "auto", ["nvidia-smi", "--device cpu"]),
        ("EMULATOR_DEVICES", 2, "cuda:2", ["no device 2"]),
        ("EMULATOR_SM", 70, "auto", ["sm_70", "sm_75 or later"]),
        ("EMULATOR_DRIVER", 11080, "auto", ["CUDA 11.8", "update"]),
        ("EMULATOR_MEGABYTES", 10, "cuda", ["memory", "10 MB"]),
    ],
)
def test_an_unusable_card_is_an_error(monkeypatch, tmp_path, variable, value, choice, words):
    monkeypatch.setenv(variable, str(value))
    assert_refused(command(*train_arguments(tmp_path / "run", device=choice)), *words)
    assert not (tmp_path / "run").exists()


@pytest.mark.cuda
@pytest.mark.slow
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
    assert outcome.status == 0 and "FAILED" not in outcome.out and "MISMATCH" not in outcome.out
    passed = [line for line in outcome.out.splitlines() if line.startswith("ok ")]
    assert {"accumulate", "sum_ft_gradient", "update_ft", "update_dense"} <= {line.split()[1] for line in passed}
    assert str(len(passed)) in outcome.out.splitlines()[-1]


def remedies(monkeypatch, driver, libraries, **modules):
    found = {"numba": "0.68.1", "numba_cuda": "0.30.4", "numpy": "2.5.2", "cuda.core": "1.3", **modules}
    monkeypatch.setattr(versions, "imported_version", lambda module: Version(found.get(module, "13.5")))
    monkeypatch.setattr(versions, "driver_version", lambda: driver)
    monkeypatch.setattr(versions, "find_toolkit", lambda: libraries)
    return {finding.name: finding.remedy for finding in versions.findings() if finding.remedy}


def test_self_test_gives_a_remedy_for_each_mismatch(monkeypatch):
    fitting = Toolkit(bindings=(13, 5), nvvm=(13, 0, 88), nvjitlink=(13, 5), nvrtc=(13, 0), links=True)
    assert remedies(monkeypatch, (13, 0), fitting) == {}
    assert remedies(monkeypatch, (13, 0), fitting, numpy="1.26") == {"numpy": "pip install 'numpy>=2.0,<2.6'"}
    too_new = remedies(monkeypatch, (12, 4), fitting)
    assert list(too_new) == ["cuda-bindings", "NVVM", "nvJitLink", "NVRTC"] and all(
        "cu12" in r for r in too_new.values()
    )
    after_torch = remedies(monkeypatch, (13, 0), Toolkit((13, 5), (13, 5, 79), (13, 0), (13, 0), links=False))
    assert list(after_torch) == ["nvJitLink"] and "nvidia-nvjitlink>=13.5,<14" in after_torch["nvJitLink"]


def test_bindings_that_are_newer_than_the_driver_need_a_downgrade(monkeypatch):
    from cuda import bindings

    from cudatrainer.device import cuda

    found = toolkit.find_toolkit()
    assert found.bindings == Version(bindings.__version__).release
    only_bindings_are_new = Toolkit((13, 0, 1), (12, 9), (12, 9), (12, 9), links=True)
    monkeypatch.setattr(cuda, "driver_version", lambda: (12, 4))
    monkeypatch.setattr(cuda, "find_toolkit", lambda: only_bindings_are_new)
    with pytest.raises(TrainerError, match=r"cuda-bindings 13\.0\.1 is too new .* CUDA 12 driver; pip .*\[cu12\]"):
        cuda._check_toolkit()


def test_a_linker_that_does_not_start_is_a_fault_of_the_toolkit(monkeypatch):
    from cuda.bindings import nvjitlink

    create = nvjitlink.create
    monkeypatch.setattr(nvjitlink, "create", lambda *_: create(1, ["-unknown"]))
    with pytest.raises(toolkit.ToolkitError, match=r"nvJitLink does not start with -arch=sm_75 \(ERROR_"):
        toolkit.find_toolkit.__wrapped__()


def test_a_linker_that_refuses_the_compilers_ptx_is_noticed(monkeypatch):
    assert toolkit.find_toolkit().links
    from_the_future = re.sub(r"\.version \S+", ".version 99.0", toolkit._empty_ptx())
    monkeypatch.setattr(toolkit, "_empty_ptx", lambda: from_the_future)
    assert not toolkit.find_toolkit.__wrapped__().links


@pytest.mark.emulator
def test_closing_one_device_leaves_the_other_current(monkeypatch):
    from cuda.bindings import driver

    from cudatrainer.device.cuda import CudaDevice, check

    monkeypatch.setenv("EMULATOR_DEVICES", "2")
    with CudaDevice(0, 1) as first, CudaDevice(1, 1) as second:
        second.allocate_pinned(1, "u1")
        with first.in_use():
            second.close()
            assert int(check(driver.cuCtxGetDevice)) == 0
