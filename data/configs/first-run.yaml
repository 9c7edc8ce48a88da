# A full-width net from the sample in about a minute: enough to count material, not to play well. As in small.yaml,
# the weights start small and the search's scores are the targets. It stops after three passes, before it memorises.
ftInit: 0.001
LR: 1e-3
endLR: 1e-5
startLambda: 1
endLambda: 1
bucketLeak: 1
batchSize: 1024
positionsPerIteration: 65536
validationPositions: 32768
trainingLength: 0.0005
stopAt: 500K
