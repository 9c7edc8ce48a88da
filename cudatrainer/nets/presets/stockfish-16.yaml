# The network of Stockfish 16.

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
width: 1536
activation: pairwise
shift: 7
outputBuckets: [0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 3, 4, 4, 4, 4, 5, 5, 5, 5, 6, 6, 6, 6, 7, 7, 7, 7]
bucketsStartEqual: true
rounded: true
evalScale: 600

# nnue-pytorch clips neither FT, PSQT nor any bias. Their clips here only keep them within their types.
FT:
  rows: HalfKAv2_hm
  weights: {type: int16, scale: 127, clip: 63, init: 0.02}
  biases: {type: int16, scale: 127, clip: 63}
  factorizer: {clip: 63}
psqt: {type: int32, scale: 9600, clip: 100}
L1:
  outputs: 16
  weights: {type: int8, scale: 64, clip: 127 / 64, order: bucket-output-input, padInputs: 32}
  biases: {type: int32, scale: 127 * 64, clip: 1000}
  factorizer: {clip: 127 / 64}
L2:
  outputs: 32
  reads: [square L1 0-14, CReLU L1 0-14]
  activation: CReLU
  weights: {type: int8, scale: 64, clip: 127 / 64, order: bucket-output-input, padInputs: 32}
  biases: {type: int32, scale: 127 * 64, clip: 1000}
L3:
  outputs: 1
  weights: {type: int8, scale: 9600 / 127, clip: 127 * 127 / 9600}
  biases: {type: int32, scale: 9600, clip: 1000}
output: L3 + L1 15

limits:
  skip: 223696  # the engine multiplies it by 9600 in int32

file:
  header: stockfish
  version: 0x7AF32F20
  featureHash: 0x7F234CB8
  tensors: [leb128 FT biases, leb128 FT weights, leb128 FT psqt]
  perBucket: [L1 biases, L1 weights, L2 biases, L2 weights, L3 biases, L3 weights]
  alignment: 1
