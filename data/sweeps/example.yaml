# Does it help to slow down the king buckets' own rows, and at which learning rate?
name: sweeps/example
config: data/configs/small-tuned.yaml
settings:
  arch: caissa-12
  data: data/trainingData/selfplay-1.dat
  validationData: data/trainingData/selfplay-2.bin
  positionsPerIteration: 32768
  trainingLength: 500K
trials:
  slow: {tensorRates: {FT.weights: 0.02}}
  even: {tensorRates: none}
grid:
  LR: [3e-3, 1e-2]
seeds: [1, 2, 3]
