# nnue-pytorch's defaults, for Stockfish's data and its score units: 800 epochs of 100 million positions.
# Its RangerLite is a relative of this Ranger, not the same rule.
filters: nnue-pytorch
loss: nnue-pytorch
startLambda: 1
endLambda: 1
lambdaFade: 0
batchSize: 16384
optimizer: ranger
ftDecay: 0
LR: 8.75e-4
lrSchedule: step
lrStep: 100M
lrGamma: 0.992
trainingLength: 80B
stopAt: 80B
