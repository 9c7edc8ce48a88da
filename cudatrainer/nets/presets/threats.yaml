# The network of Caissa's threat inputs: format 17 at width 768, with the table TI.
# Where the engine's format 18 keeps TI is not known, so the file is our own. docs/threats.md says how to change it.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  9, 10, 11,
  12, 13, 14, 15,
  16, 17, 18, 19,
  20, 21, 22, 23,
  24, 25, 26, 27,
  28, 29, 30, 31,
]
width: 768
activation: pairwise
outputBuckets: 8
splitByQueen: true
bucketsStartEqual: true
rounded: true
evalScale: 173.7177927613007  # 400 / ln 10: a score of 400 is odds of ten to one
evalRule: caissa

FT:
  weights: {type: int16, scale: 255, clip: 5, init: 0.1}
  biases: {type: int16, scale: 255, clip: 5}
  factorizer: {clip: 0.99}
TI:
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
# The engine shifts a pair's product right by 9, so an activation of 1 is 255 * 255 / 512 from here on.
L1:
  outputs: 16
  activation: CReLU
  weights: {type: int8, scale: 64, clip: 127 / 64, order: blocks-of-4}
  biases: {type: int32, scale: 64 * 255 * 255 / 512, clip: 64}
L2:
  outputs: 32
  activation: CReLU
  weights: {type: int8, scale: 64, clip: 127 / 64, order: blocks-of-4}
  biases: {type: int32, scale: 64 * 255 * 255 / 512, clip: 64}
L3:
  outputs: 1
  weights: {type: int16, scale: 262144 * 512 / 255 / 255, clip: 32767 * 255 * 255 / 512 / 262144}
  biases: {type: int32, scale: 262144, clip: 64}

file:
  header: 1018
  tensors: [FT weights, FT biases, TI weights]
  perBucket: [L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
  alignment: 64
  padding: zeros
