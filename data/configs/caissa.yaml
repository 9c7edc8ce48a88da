# Both stages of Caissa's recipe (docs/recipe.md). They train into eval/stage1 and eval/stage2.
bucketLeak: 0.5
stages:
  - name: stage1  # from random weights, on a blend of search scores and game results
    trainingLength: 160B
    LR: 1e-3
    startLambda: 0.9
    endLambda: 0.5
  - name: stage2  # on game results alone, which is the default
    startFrom: net
    trainingLength: 150B
    LR: 1e-4
