# What threat inputs are worth on little data, at one width and recipe. docs/threats.md has the results.
name: sweeps/threats
config: data/configs/small-tuned.yaml
settings:
  data: data/trainingData
  accumulatorSize: 768
seeds: [1, 2, 3]
trials:
  without: {arch: caissa-17}
  with: {arch: threats}
  slow-threats: {arch: threats, tensorRates: {FT.weights: 0.02, TI: 0.1}}
  slower-threats: {arch: threats, tensorRates: {FT.weights: 0.02, TI: 0.02}}
