# Stage 1 of Caissa's recipe (docs/recipe.md): from random weights, on a blend of search scores and game results.
name: stage1
LR: 1e-3
startLambda: 0.9
endLambda: 0.5
trainingLength: 160
bucketLeak: 0.5
stopAt: 160B  # training would otherwise go on at the end values
