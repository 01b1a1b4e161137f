"""A batch of linear regressions with dropout, trained by `Trainer`."""

import torch

from ray_fair.nn.backend import Backend
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.linear import Linear
from ray_fair.nn.module import BatchedModule, stack_modules
from ray_fair.nn.random import RunGenerators
from ray_fair.training.optimizer import OptimizerSettings
from ray_fair.training.selection import BestMetric
from ray_fair.training.trainer import Trainer, Validation

RUN_COUNT = 2


class Regression(BatchedModule):
    def __init__(self):
        super().__init__()
        self.dropout, self.linear = Dropout(0.25), Linear(5, 1)

    def forward(self, x):
        """Return each run's mean squared error from the first feature."""
        return (self.linear(self.dropout(x)) - x[..., :1]).square().mean((1, 2))


def train_regression(device, hook=lambda phase, module: None, epoch_count=40, **options):
    """Return the selected weights and each run's losses.

    Each epoch calls `hook(phase, module)` with the phases "start", "validation" and "backward".
    `options` are passed to `Trainer`.
    """
    torch.manual_seed(0)
    generators = RunGenerators(range(RUN_COUNT), Backend(device, torch.float64))
    module = stack_modules([Regression() for _ in range(RUN_COUNT)], generators)
    x = torch.randn(RUN_COUNT, 30, 5, dtype=torch.float64).to(device)
    trainer = Trainer(module, [OptimizerSettings(0.05)] * RUN_COUNT, **options)

    def run_epoch():
        hook("start", module)
        with trainer.evaluation_mode():
            hook("validation", module)
            trainer.validate(module(x))
        # Autograd runs the earliest-created node last, so the hook fires after the other gradients.
        probe = module.linear.bias.sum(1)
        probe.register_hook(lambda gradient: hook("backward", module))
        loss = module(x) + 0 * probe
        trainer.minimize(loss)
        return loss

    rules = [BestMetric("error", minimize=True)] * RUN_COUNT
    results = trainer.fit(
        run_epoch, epoch_count, Validation(lambda errors: {"error": errors}, rules)
    )
    return module.state_dict(), [result.history["train_loss"].tolist() for result in results]
