# The network of Renegade (https://github.com/pkrisz99/Renegade) at commit b792453.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  5,  6,  7,
   8,  8,  9,  9,
  10, 10, 11, 11,
  10, 10, 11, 11,
  12, 12, 13, 13,
  12, 12, 13, 13,
  12, 12, 13, 13,
]
width: 1600
activation: SCReLU
outputBuckets: 8
rounded: true
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 0.99}
  biases: {type: int16, scale: 255, clip: 1.98}
  factorizer: {clip: 0.99}
L1:
  outputs: 1
  weights: {type: int16, scale: 64, clip: 1.98, order: bucket-output-input}
  biases: {type: int16, scale: 255 * 64, clip: 1.98}

file:
  tensors: [FT weights, FT biases, L1 weights, L1 biases]
