# The network of Obsidian (https://github.com/gab8192/Obsidian) at commit 44239cc.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  8,  9,  9,
  10, 10, 10, 10,
  11, 11, 11, 11,
  11, 11, 11, 11,
  12, 12, 12, 12,
  12, 12, 12, 12,
]
width: 1536
activation: pairwise
shift: 9
outputBuckets: 8
rounded: true
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
# L1's scale is 128, but the engine divides the sums by 255 * 255 * 128 >> 9, which is 16256.
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, scale: 16256 * 512 / 255 / 255, clip: 0.99}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 32
  activation: CReLU
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [FT weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
