# The recipe of bullet's first example (docs/bullet.md): 40 superbatches of 6,104 batches.
# Its bullet-buckets trains for 64B positions, and its bullet-multilayer for 80B.
arch: bullet-simple
filters: none
batchSize: 16384
optimizer: bullet-adamw  # for its Ranger: `optimizer: ranger` and `beta1: 0.99`
tensorDecays: {all: 0.01}
LR: 1e-3
endLR: 2.43e-6
startLambda: 0.25  # 1 - wdl
endLambda: 0.25
lambdaFade: 0
trainingLength: 4B
stopAt: 4B
checkpointInterval: 1B
