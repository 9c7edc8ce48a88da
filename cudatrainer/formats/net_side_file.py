"""`NET.json`, which holds the architecture of a packed net whose header does not tell it."""

import json
import zlib
from pathlib import Path

from cudatrainer.errors import TrainerError, file_errors
from cudatrainer.formats import net_files
from cudatrainer.formats.circle_model import side_file
from cudatrainer.nets.architecture import Architecture
from cudatrainer.nets.layout import Container
from cudatrainer.nets.model import PackedNet
from cudatrainer.nets.presets import architecture_spelled, spelling_of
from cudatrainer.support.atomic import atomic_write
from cudatrainer.support.file_kinds import head_of

VERSION_KEY, VERSION = "netSideFile", 1
START = f'{{"{VERSION_KEY}"'.encode()
BLOCK_BYTES = 1 << 20


def has_net_side_file(net: Path) -> bool:
    """It may still be that of an earlier net of the same name."""
    return head_of(side_file(net)).startswith(START)


def write_net_and_side_file(path: Path, net: PackedNet, container: Container | None = None) -> None:
    with atomic_write(side_file(path)) as side:
        checksum = net_files.write_net(path, net, container)
        side.write(json.dumps({VERSION_KEY: VERSION, "arch": spelling_of(net.architecture), "net": checksum}).encode())


def remove_net_side_file(net: Path) -> None:
    if has_net_side_file(net):
        with file_errors(side_file(net), "remove"):
            side_file(net).unlink()


def _checksum_of(net: Path) -> int:
    checksum = 0
    with file_errors(net, "read the net"), open(net, "rb") as file:
        while block := file.read(BLOCK_BYTES):
            checksum = zlib.crc32(block, checksum)
    return checksum


def architecture_in_side_file(net: Path) -> Architecture | None:
    """None without a side file, or if that was written for other bytes than the net now has."""
    if not has_net_side_file(net):
        return None
    try:
        content = json.loads(head_of(side_file(net)))
        version, checksum, architecture = content[VERSION_KEY], content["net"], architecture_spelled(content["arch"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError, TrainerError):
        version = None
    if version != VERSION:
        raise TrainerError(
            f"{side_file(net)}: the side file is damaged, or from a newer cudatrainer; remove it, and give --arch"
        )
    return architecture if checksum == _checksum_of(net) else None
