# The network of Viridithas (https://github.com/cosmobobak/viridithas) at commit 8bc0706.
# Only read from the engine's source, and not checked against a build.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  9, 10, 11,
   8,  9, 10, 11,
  12, 12, 13, 13,
  12, 12, 13, 13,
  14, 14, 15, 15,
  14, 14, 15, 15,
]
width: 1024
activation: pairwise
shift: 9
outputBuckets: 8
rounded: true
evalScale: 240

FT:
  rows: merged-kings
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
TI:
  victims: [NR, PNBRQ, PNBR, PNBR, PNBRQ, none]
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
PP:
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 32
  activation: hardSwish
  weights: {type: int8, scale: 64, clip: 127 / 64, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 64
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
  factorizer: {clip: 1.98}
L3:
  outputs: 1
  reads: [gate L2 + hardSwish L1]
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
  factorizer: {clip: 1.98}

file:
  tensors: [PP weights, TI weights, FT weights, FT biases,
    L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
  compression: zstd
  alignment: 1
