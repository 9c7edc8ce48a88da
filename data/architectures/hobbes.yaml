# The network of Hobbes (https://github.com/kelseyde/hobbes-chess-engine) at commit e35ccd8.
# Only read from the engine's source, and not checked against a build.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  8,  9,  9,
  10, 10, 11, 11,
  12, 12, 13, 13,
  12, 12, 13, 13,
  14, 14, 15, 15,
  14, 14, 15, 15,
]
width: 768
activation: pairwise
shift: 9
outputBuckets: 8
rounded: true
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
TI:
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, scale: 128, clip: 127 / 128, order: input-bucket-output}
  biases: {type: int32, scale: 64, clip: 1.98}
L2:
  outputs: 32
  activation: CReLU
  weights: {type: int32, scale: 64, clip: 1.98, order: input-bucket-output}
  biases: {type: int32, scale: 64 * 64 * 64, clip: 1.98}
L3:
  outputs: 1
  weights: {type: int32, scale: 64, clip: 1.98, order: input-bucket-output}
  biases: {type: int32, scale: 64 * 64 * 64 * 64, clip: 1.98}

file:
  tensors: [FT weights, TI weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
