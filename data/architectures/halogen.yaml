# The network of Halogen (https://github.com/KierenP/Halogen) at commit ceb2e08.
# Checked against the built engine. That rounds L1's biases once more, so an eval may differ by 1.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  4,  5,  5,
   6,  6,  6,  6,
   6,  6,  6,  6,
   7,  7,  7,  7,
   7,  7,  7,  7,
   7,  7,  7,  7,
   7,  7,  7,  7,
]
width: 768
activation: pairwise
shift: 9
outputBuckets: 8
rounded: true
evalScale: 192.5
evalRule: fractional

FT:
  weights: {type: int16, scale: 255, clip: 0.99, init: 0.1}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
TI:
  victims: [PNR, PNBRQK, PNBRK, PNBRK, PNBRQK, PNBR]
  order: by-square
  mutual: twice
  weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 16
  activation: dual
  weights: {type: int8, storedAs: int16, scale: 64, clip: 127 / 64, order: bucket-output-input}
  biases: {type: int16, scale: 255 * 64, clip: 1.98}
L2:
  outputs: 32
  activation: CReLU
  weights: {type: float32, clip: 1.98, order: bucket-output-input}
  biases: {type: float32, clip: 1.98}
L3:
  outputs: 1
  weights: {type: float32, clip: 1.98, order: bucket-output-input}
  biases: {type: float32, clip: 1.98}

file:
  tensors: [FT weights, TI weights, FT biases, L1 weights, L1 biases, L2 weights, L2 biases, L3 weights, L3 biases]
