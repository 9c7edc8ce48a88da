# The network of the `advanced` example of bullet (https://github.com/jw1912/bullet) at commit 48898e1.
# Only read. The example saves no file, so this is Pawnocchio's, whose network it is.
# Its penalty on L1's inputs is --sparsityPenalty 0.005.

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
  victims: [NR, PNBRQ, PNBR, PNBR, PNBRQ, none]
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
PP:
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
# The engine takes 128 for a pair's product of 1, which is 255 * 255 / 512. L1's scale makes up for that.
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, scale: 128 * 256 * 256 / 255 / 255, clip: 127 / 128 * 255 * 255 / 256 / 256, order: input-bucket-output}
  biases: {type: int32, scale: 16384, clip: 1.98}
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
  tensors: [FT weights, PP weights, TI weights, FT biases,
    L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
