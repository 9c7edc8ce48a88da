# The network of Clover (https://github.com/lucametehau/CloverEngine) at commit e647926.
# Checked against the built engine.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   0,  1,  2,  3,
   4,  4,  5,  5,
   4,  4,  5,  5,
   6,  6,  6,  6,
   6,  6,  6,  6,
   6,  6,  6,  6,
   6,  6,  6,  6,
]
width: 1280
activation: SCReLU
outputBuckets: 8
rounded: true
evalScale: 225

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
