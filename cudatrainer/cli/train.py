"""Trains a network. Repeating a command continues its run."""

import argparse
from pathlib import Path

from cudatrainer.cli.options import add_as_in_training
from cudatrainer.cli.signals import stopping_on_signals
from cudatrainer.settings import FILTER_FLAGS, NAMES, WDL, Settings

GROUPS = {
    "most runs need only these": "name data arch accumulatorSize recipe trainingLength LR wdl batchSize net device",
    "data": "validationData dataFormat dataWeights scoreScale validationPositions validationSeed bucketLeak",
    "filters": " ".join(FILTER_FLAGS),
    "the first weights": "netArch seed init ftInit factorizerInit threatInit factorizer reviveDeadNeurons",
    "the learning rate": "endLR lrSchedule lrStep lrGamma warmupIterations",
    "the loss": "startLambda endLambda lambdaFade loss lossPower winCurve sparsityPenalty rounded",
    "the optimizer": "optimizer beta1 beta2 ftDecay tensorRates tensorDecays tensorClips averageFrom",
    "freezing": "freezeFeatureTransformer frozenTensors frozenVariants",
    "stopping and resuming": "stopAt iterations resume restartSchedule overwrite",
    "saving and reports": "saveEvery checkpointInterval keepCheckpoints bestBy positionsPerIteration detailsInterval "
    "tensorboard",
    "the machine": "threads cudaAwareMpi",
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [--name DIR] [--data PATH ...] [--config FILE.yaml] [options]"
    parser.add_argument("--config", type=Path, metavar="FILE.yaml", help="settings by flag name; flags win")
    for title, flags in GROUPS.items():
        group = parser.add_argument_group(title)
        for flag in flags.split():
            if flag == WDL:
                weight = "the weight of the game's result, as in bullet; it sets both lambdas to 1 - X, with no fade"
                group.add_argument("--wdl", default=argparse.SUPPRESS, metavar="X", help=weight)
            else:
                add_as_in_training(group, NAMES[flag])


def run(arguments: argparse.Namespace) -> None:
    flags = {NAMES.get(flag, flag): value for flag, value in vars(arguments).items() if flag in (*NAMES, WDL)}
    settings = Settings.from_config(arguments.config, **flags) if arguments.config else Settings(**flags)

    from cudatrainer.trainer import Trainer

    with Trainer(settings, _ranks=arguments.ranks) as trainer, stopping_on_signals(trainer.stop, arguments.ranks.leads):
        trainer.run()
