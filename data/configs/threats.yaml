# The recipe of Caissa's author for his net with threat inputs (docs/threats.md).
arch: threats
bucketLeak: 0.5
stages:
  - trainingLength: 100B
    LR: 1e-3
    endLR: 5e-6
    startLambda: 0.9
    endLambda: 0.5
  - trainingLength: 120B  # with the weights and the Adam state of the first, on game results alone
    LR: 1e-4
    endLR: 2.5e-6
