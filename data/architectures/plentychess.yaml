# The network of PlentyChess (https://github.com/Yoshie2000/PlentyChess) at commit 20878a8.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  8,  9,  9,
  10, 10, 10, 10,
  11, 11, 11, 11,
  11, 11, 11, 11,
  11, 11, 11, 11,
  11, 11, 11, 11,
]
width: 1024
activation: pairwise
shift: 9
outputBuckets: 8
rounded: true
evalScale: 287

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
TI:
  victims: [NR, PNBRQ, PNBR, PNBR, PNBRQ, none]
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
PP:
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, scale: 64, clip: 127 / 64, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 32
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  reads: [SCReLU L2, dual L1]
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [FT weights, PP weights, TI weights, FT biases,
    L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
  compression: leb128
  alignment: 1
