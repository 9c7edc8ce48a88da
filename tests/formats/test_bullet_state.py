"""Importing bullet's optimiser_state."""

import struct

import numpy as np
import pytest

from cudatrainer.formats.exchange import read_any
from tests.support import GOLDEN, assert_refused, command, succeed, train

WIDTH = 32


def golden_floats():
    """The golden multilayer net, read without the trainer's help, and laid out as bullet keeps it in training."""
    content, at, tensors = (GOLDEN / "bullet/multilayer.bin").read_bytes(), 0, {}
    for name, dtype, shape, scale in [
        ("l0w", "<i2", (7680, WIDTH), 255),
        ("l0b", "<i2", (WIDTH,), 255),
        ("l1w", "i1", (8 * 16, WIDTH), 64),
        ("l1b", "<f4", (8 * 16,), 1),
        ("l2w", "<f4", (8 * 32, 16), 1),
        ("l2b", "<f4", (8 * 32,), 1),
        ("l3w", "<f4", (8, 32), 1),
        ("l3b", "<f4", (8,), 1),
    ]:
        stored = np.frombuffer(content, dtype, np.prod(shape), at).reshape(shape)
        tensors[name], at = (stored if name == "l0w" else stored.T) / np.float32(scale), at + stored.nbytes
    tensors["l0f"] = np.random.default_rng(1).integers(-20, 20, (768, WIDTH)) / np.float32(255)
    tensors["l0w"] = tensors["l0w"] - np.tile(tensors["l0f"], (10, 1))
    return tensors


def write_state(folder, weights):
    folder.mkdir(parents=True, exist_ok=True)
    for file, change in {
        "weights": lambda w: w,
        "momentum": lambda w: w / 2**20,
        "velocity": lambda w: w * w / 2**30,
    }.items():
        parts = (
            name.encode() + b"\n" + struct.pack("<Q", values.size) + change(values).astype("<f4").tobytes()
            for name, values in sorted(weights.items())
        )
        (folder / f"{file}.bin").write_bytes(b"".join(parts))
    return folder


def convert(folder, target, layout, *flags):
    return command("convertCheckpoint", folder, target, "--to", layout, "--arch", "bullet-multilayer", *flags)


def test_it_packs_to_bullets_own_file(tmp_path):
    write_state(tmp_path / "net-10/optimiser_state", golden_floats())
    for source in ("net-10", "net-10/optimiser_state"):
        assert convert(tmp_path / source, tmp_path / "net.bin", "bin").status == 0
        assert (tmp_path / "net.bin").read_bytes() == (GOLDEN / "bullet/multilayer.bin").read_bytes()


def test_a_run_goes_on_from_it_with_the_moments_of_a_summed_loss(tmp_path):
    state, checkpoint = write_state(tmp_path / "state", golden_floats()), tmp_path / "net.ckpt"
    assert convert(state, checkpoint, "caissa", "--batchSize", 256, "--positions", "2M").status == 0
    model = read_any(checkpoint).model
    assert model.weights["factorizer"].any()
    for name, weights in model.weights.items():
        np.testing.assert_allclose(model.first_moments[name], weights * 256 / 2**20, rtol=1e-6)
        np.testing.assert_allclose(model.second_moments[name], weights**2 * 256**2 / 2**30, rtol=1e-6)

    train(tmp_path / "run", resume=checkpoint, iterations=1, accumulatorSize=None)
    assert read_any(tmp_path / "run/run.ckpt").positions == 2_001_024
    assert "arch: bullet-multilayer" in succeed("inspectCheckpoint", tmp_path / "run/run.ckpt")


def test_the_weights_alone_begin_with_fresh_moments(tmp_path):
    state = write_state(tmp_path / "state", golden_floats())
    for name in ("momentum.bin", "velocity.bin"):
        (state / name).unlink()
    assert convert(state, tmp_path / "net.bin", "bin").status == 0
    assert (tmp_path / "net.bin").read_bytes() == (GOLDEN / "bullet/multilayer.bin").read_bytes()
    assert convert(state, tmp_path / "net.ckpt", "caissa").status == 0
    model = read_any(tmp_path / "net.ckpt").model
    assert not any(model.steps.values()) and not any(each.any() for each in model.second_moments.values())


@pytest.mark.parametrize(
    ("change", "facts"),
    [
        (lambda tensors: tensors.pop("l0f"), ["needs", "l0f"]),
        (lambda tensors: tensors.update(l2w=tensors["l2w"][:8]), ["l2w", "2048", "4096"]),
        (lambda tensors: tensors.update(l0b=tensors["l0b"][:20]), ["width", "multiple of 8"]),
        (lambda tensors: tensors["l3b"].fill(np.inf), ["L3"]),
    ],
)
def test_another_network_is_refused(tmp_path, change, facts):
    change(tensors := golden_floats())
    assert_refused(convert(write_state(tmp_path / "state", tensors), tmp_path / "out", "caissa"), *facts)


def test_a_damaged_folder_is_refused(tmp_path):
    state, out = write_state(tmp_path / "state", golden_floats()), tmp_path / "out"
    assert_refused(command("convertCheckpoint", state, out, "--to", "caissa"), "--arch")
    assert_refused(convert(state, state / "weights.bin", "bin"), "weights.bin")
    (state / "velocity.bin").write_bytes((state / "velocity.bin").read_bytes()[:-1])
    assert_refused(convert(state, out, "caissa"), "velocity.bin", "truncated")
    (state / "momentum.bin").unlink()
    assert_refused(convert(state, out, "caissa"), "momentum.bin")
    assert not out.exists()
