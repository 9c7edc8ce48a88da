# bullet's example with king buckets and output buckets. The file is its quantised.bin.

# The own king's bucket on the files a to d, from the own first rank up. On e to h the board is mirrored.
kingMap: [
   0,  1,  2,  3,
   4,  4,  5,  5,
   6,  6,  6,  6,
   7,  7,  7,  7,
   8,  8,  8,  8,
   8,  8,  8,  8,
   9,  9,  9,  9,
   9,  9,  9,  9,
]
width: 1024
activation: SCReLU
outputBuckets: 8
rounded: false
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
  header: none
  tensors: [FT weights, FT biases, L1 weights, L1 biases]
  alignment: 64
  padding: bullet
