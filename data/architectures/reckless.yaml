# The network of Reckless (https://github.com/codedeliveryservice/Reckless) at commit 789de89.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  8,  8,  8,
   9,  9,  9,  9,
   9,  9,  9,  9,
   9,  9,  9,  9,
   9,  9,  9,  9,
   9,  9,  9,  9,
]
width: 768
activation: pairwise
shift: 9
outputBuckets: [0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5, 5, 5, 6, 6, 6, 7, 7, 7, 7]
rounded: true
evalScale: 380

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
TI:
  victims: [PNR, PNBRQ, PNBR, PNBR, PNBRQ, PNBR]
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 16
  activation: CReLU
  weights: {type: int8, scale: 64, clip: 127 / 64, order: blocks-of-4}
  biases: {type: float32, clip: 1.98}
L2:
  outputs: 32
  activation: CReLU
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  weights: {type: float32, clip: 1.98}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [TI weights, FT weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
