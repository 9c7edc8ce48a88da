# The network of Caissa 1.26, in net format 12.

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
width: 1024
activation: SCReLU
outputBuckets: 8
bucketsStartEqual: true
rounded: true
evalScale: 173.7177927613007  # 400 / ln 10: a score of 400 is odds of ten to one
evalRule: caissa

FT:
  weights: {type: int16, scale: 255, clip: 1000, init: 2 / 32}
  biases: {type: int16, scale: 255, clip: 1000}
L1:
  outputs: 1
  # The engine multiplies an accumulator of up to 255 by a weight in int16, hence the clip at 127.
  weights: {type: int16, scale: 16384 / 255, clip: 127 * 255 / 16384, init: 2 / 2048}
  biases: {type: int32, scale: 16384, clip: 131072}

file:
  header: 12
  tensors: [FT weights, FT biases]
  perBucket: [L1 weights, L1 biases]
  alignment: 64
  padding: zeros
