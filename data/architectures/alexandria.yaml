# The network of Alexandria (https://github.com/PGG106/Alexandria) at commit 2ebf114.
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
width: 1536
activation: pairwise
shift: 10
outputBuckets: [7, 7, 7, 7, 7, 6, 6, 6, 5, 5, 5, 4, 4, 4, 3, 3, 3, 3, 2, 2, 2, 2, 1, 1, 1, 1, 0, 0, 0, 0, 0, 0, 0]
rounded: true
evalScale: 362

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, scale: 64, clip: 127 / 64, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 32
  activation: SCReLU
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  weights: {type: float32, clip: 1.98, order: input-bucket-output}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [FT weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
