# The network of Stockfish 19.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
  28, 29, 30, 31,
  24, 25, 26, 27,
  20, 21, 22, 23,
  16, 17, 18, 19,
  12, 13, 14, 15,
   8,  9, 10, 11,
   4,  5,  6,  7,
   0,  1,  2,  3,
]
width: 1024
activation: pairwise
ceiling: 255 / 256
shift: 9
outputBuckets: [0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7]
bucketsStartEqual: true
rounded: true
evalScale: 600

# nnue-pytorch clips neither FT, PSQT nor any bias. Their clips here only keep them within their types.
FT:
  rows: HalfKAv2_hm
  weights: {type: int16, scale: 256, clip: 63, init: 0.02}
  biases: {type: int16, scale: 256, clip: 63}
  factorizer: {clip: 63}
TI:
  victims: [NR, PNBRQ, PNBR, PNBR, PNBRQ, none]
  weights: {type: int8, scale: 256, clip: 127 / 256, init: 0.005}
PP:
  weights: {type: int8, scale: 256, clip: 127 / 256, init: 0.005}
psqt: {type: int32, scale: 9600, clip: 100}
L1:
  outputs: 32
  weights: {type: int8, scale: 128, clip: 127 / 128, order: bucket-output-input, padInputs: 32}
  biases: {type: int32, scale: 16384, clip: 1000}
  factorizer: {clip: 127 / 128}
L2:
  outputs: 32
  reads: [square L1, CReLU L1]
  ceiling: 127 / 128
  weights: {type: int8, scale: 64, clip: 127 / 64, order: bucket-output-input}
  biases: {type: int32, scale: 8192, clip: 1000}
L3:
  outputs: 1
  reads: [square L1, CReLU L1, square L2, CReLU L2]
  ceiling: 127 / 128
  weights: {type: int8, scale: 128, clip: 127 / 128}
  biases: {type: int32, scale: 16384, clip: 1000}
output: L3 + L1 30 - L1 31

file:
  header: stockfish
  version: 0x6A448AFA
  featureHash: 0xCB685B13
  tensors: [leb128 FT biases, TI weights, leb128 TI psqt, PP weights, leb128 PP psqt, leb128 FT weights, leb128 FT psqt]
  perBucket: [L1 biases, L1 weights, L2 biases, L2 weights, L3 biases, L3 weights]
  alignment: 1
