# bullet-simple, with a table of passed pawns beside FT.

width: 128
activation: SCReLU
rounded: true
evalScale: 400

FT:
  weights: {type: int16, scale: 255, clip: 1.98}
  biases: {type: int16, scale: 255, clip: 1.98}
inputs:
  passed:
    file: passed_pawns.py
    function: passed_pawns
    rows: 128
    maxActive: 30
    weights: {type: int8, scale: 255, clip: 127 / 255, init: 0.005}
L1:
  outputs: 1
  weights: {type: int16, scale: 64, clip: 1.98}
  biases: {type: int16, scale: 255 * 64, clip: 1.98}

file:
  tensors: [FT weights, passed weights, FT biases, L1 weights, L1 biases]
