"""Stockfish's files with hashes for their integers. They are written here without any of the trainer's code."""

import struct

import numpy as np

from tests.formula_net import hashed_tensor

# The width, the version, the header's hash and the features' hash.
HEADERS = {
    "15.1": (1024, 0x7AF32F20, 0x1C102EF2, 0x7F234CB8),
    "16": (1536, 0x7AF32F20, 0x1C102B72, 0x7F234CB8),
    "16.1": (2560, 0x7AF32F20, 0x1C103072, 0x7F234CB8),
    "17.1": (3072, 0x7AF32F20, 0x1C1020F2, 0x7F234CB8),
    "small": (128, 0x7AF32F20, 0x1C103C92, 0x7F234CB8),
    "18": (1024, 0x7AF32F20, 0xEC102EF2, 0x8F234CB8),
    "19": (1024, 0x6A448AFA, 0xA85B2205, 0xCB685B13),
}
SHA256 = {
    "15.1": "a7a1c22384ab63e407a70b153f9b08e3007e2192efca00de7bcdc5201c54c2e0",
    "16": "962d3d208ce1fe4207d3e6e78abf82b24dce0bcda0b0e8793b4dd3a26dca3cea",
    "17.1": "dc4fc52d43039dce9aac6dea08ec018460418a363af0b6e8d1dc43548a1962ab",
    "small": "7e82570e75032e228a26efb89115202520e51e8d4aebe9bd28bc9e4b2fcc8f16",
    "18": "59829e1ff8eeb79ab51bc45de2e459e3058da053eec08935c18e18ad03655677",
    "19": "7700b951af8012e5589646829e9aafa6d293650b34ba1c6f19b213b2f0382b1e",
}


def _block(*tensors):
    """No value here needs over three bytes."""
    values = np.concatenate(tensors, axis=None).astype(np.int16)
    lengths = 1 + ((values < -64) | (values >= 64)).astype(np.int8) + ((values < -8192) | (values >= 8192))
    places = range(lengths.max())
    digits = [(values >> 7 * k & 127).astype(np.uint8) | np.uint8(128) * (lengths > k + 1) for k in places]
    content = np.stack(digits, axis=1)[np.stack([lengths > k for k in places], axis=1)].tobytes()
    return b"COMPRESSED_LEB128" + struct.pack("<I", len(content)) + content


def _tables(version, width):
    def of_table(rows, salts, reach):
        return hashed_tensor((rows, width), salts[0], 70), hashed_tensor((rows, 8), salts[1], reach)

    biases, (pieces, psqt) = hashed_tensor((width,), 2, 100), of_table(22528, (1, 9), 10000)
    if version == "15.1":
        return biases.astype("<i2"), pieces.astype("<i2"), psqt.astype("<i4")
    if version not in ("18", "19"):
        return map(_block, (biases, pieces, psqt))
    threats, threat_psqt = of_table(79856 if version == "18" else 59808, (10, 11), 1000)
    if version == "18":
        return _block(biases), threats.astype("i1"), _block(pieces), _block(threat_psqt, psqt)
    pairs, pair_psqt = of_table(4560, (12, 13), 1000)
    listed = threats.astype("i1"), _block(threat_psqt), pairs.astype("i1"), _block(pair_psqt)
    return _block(biases), *listed, _block(pieces), _block(psqt)


def formula_file(version):
    width, file_version, net_hash, feature_hash = HEADERS[version]
    ft_hash, (outputs, second, third) = feature_hash ^ 2 * width, (32, 64, 128) if version == "19" else (16, 32, 32)
    stack = [
        ("<i4", hashed_tensor((8, outputs), 4, 4000)),
        ("i1", hashed_tensor((8, outputs, width), 3, 5)),
        ("<i4", hashed_tensor((8, 32), 6, 4000)),
        ("i1", hashed_tensor((8, 32, second), 5, 50) * (np.arange(second) < (64 if version == "19" else 30))),
        ("<i4", hashed_tensor((8, 1), 8, 4000)),
        ("i1", hashed_tensor((8, third), 7, 127)),
    ]
    pieces = [struct.pack("<III7sI", file_version, net_hash, 7, b"formula", ft_hash), *_tables(version, width)]
    for bucket in range(8):
        pieces += [struct.pack("<I", net_hash ^ ft_hash), *(values[bucket].astype(kind) for kind, values in stack)]
    return b"".join(map(bytes, pieces))
