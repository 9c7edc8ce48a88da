# A full-width net from about a million positions. So little data needs small initial weights, the search's scores
# as targets, and a short run: a longer one only memorises. Judge the result on --validationData.
ftInit: 0.003
LR: 1e-3
endLR: 1e-5
startLambda: 1
endLambda: 1
batchSize: 4096
positionsPerIteration: 131072
validationPositions: 65536
trainingLength: 0.001
stopAt: 1M
