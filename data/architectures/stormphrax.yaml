# The network of Stormphrax (https://github.com/Ciekce/Stormphrax) at commit 2402cae.
# Checked against the built engine.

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
evalScale: 400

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
  activation: dual
  weights: {type: int8, scale: 128, clip: 127 / 128, order: blocks-of-4}
  biases: {type: int32, scale: 4096, clip: 1.98}
L2:
  outputs: 64
  weights: {type: int32, scale: 64, clip: 1.98}
  biases: {type: int32, scale: 64 * 64 * 64, clip: 1.98}
L3:
  outputs: 1
  reads: [CReLU L2 + dual L1]
  weights: {type: int32, scale: 64, clip: 1.98}
  biases: {type: int32, scale: 64 * 64 * 64 * 64, clip: 1.98}

file:
  tensors: [FT weights, PP weights, TI weights, FT biases,
    L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
  header:
    - text CBNF
    - u16 1 14  # the version, and flags: mirrored, merged kings, pairwise
    - u8 0 5 0  # padding, the kind of network, and CReLU
    - u16 width
    - u8 144 8  # 128 more than the king buckets, and the output buckets
    - name 48
  alignment: 1
