# What each line of small-tuned.yaml is worth, and what else was tried. docs/experiments.md has the results.
name: sweeps/small
config: data/configs/small-tuned.yaml
settings:
  data: data/trainingData
seeds: [1, 2, 3]
trials:
  tuned: {averageFrom: 1M}
  small:  # small.yaml
    {ftInit: 0.003, factorizerInit: 0, tensorRates: none, bucketLeak: 0, lambdaFade: 120, LR: 1e-3,
     lrSchedule: cosine, warmupIterations: 0, trainingLength: 1M}
  own-rows: {ftInit: 0.003, factorizerInit: 0, tensorRates: none}
  rows-at-a-tenth: {tensorRates: {FT.weights: 0.1}}
  fade: {lambdaFade: 120}
  no-leak: {bucketLeak: 0}
  slower: {LR: 1e-3}
  cosine: {lrSchedule: cosine, warmupIterations: 0}
  shorter: {trainingLength: 1M}
  longer: {trainingLength: 3.9M}
  decay: {ftDecay: 1}
  power: {lossPower: 2.5}
  ranger: {optimizer: ranger}
