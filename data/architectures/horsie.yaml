# The network of Horsie (https://github.com/liamt19/Horsie) at commit a2ac89c.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  9, 10, 11,
   8,  9, 10, 11,
  12, 12, 13, 13,
  12, 12, 13, 13,
  12, 12, 13, 13,
  12, 12, 13, 13,
]
width: 2048
activation: pairwise
shift: 10
outputBuckets: 8
rounded: true
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
L1:
  outputs: 16
  activation: SCReLU
  weights: {type: int8, scale: 132, clip: 127 / 132, order: blocks-of-4}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 32
  activation: SCReLU
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [FT weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
