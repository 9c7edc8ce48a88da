# The best recipe that we have found for about a million positions. docs/experiments.md gives each line's worth.
# So few cannot fill 32 king buckets, so the net learns in the rows that the buckets share, and their own hardly move.
ftInit: 0
factorizerInit: 0.01
tensorRates: {FT.weights: 0.02}
bucketLeak: 1  # likewise, neighbouring output buckets share their positions
startLambda: 1
endLambda: 1
lambdaFade: 0  # a game's result is too noisy a target
LR: 3e-3
endLR: 1e-5
lrSchedule: linear
warmupIterations: 3
batchSize: 4096
positionsPerIteration: 131072
validationPositions: 65536
trainingLength: 2M
stopAt: 2M
