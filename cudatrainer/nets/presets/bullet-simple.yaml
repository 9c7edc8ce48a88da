# bullet's first example: 768 inputs and one layer. The file is its quantised.bin.

kingMap: none  # or a list of 32 buckets for a mirrored board, or of 64 for a whole one
width: 128
activation: SCReLU  # or CReLU, or pairwise
outputBuckets: 1
rounded: false  # true shows the training passes the weights as the engine will have them
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 1.98}
  biases: {type: int16, scale: 255, clip: 1.98}
L1:
  outputs: 1
  weights: {type: int16, scale: 64, clip: 1.98, order: bucket-output-input}
  biases: {type: int16, scale: 255 * 64, clip: 1.98}

file:
  header: none
  tensors: [FT weights, FT biases, L1 weights, L1 biases]
  alignment: 64
  padding: bullet
