"""The seconds of one run in plain PyG: a few steps of the tests' references, scaled to full length.

The references normalize the adjacency once, keep it sparse, and validate in every epoch.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from benchmarks.cases import get_params
from benchmarks.timing import measure_seconds
from ray_fair.link.splits import get_link_split
from ray_fair.metrics.node import compute_node_metrics
from ray_fair.nn.backend import Backend
from ray_fair.node.attacks.targets import connect_injected_nodes
from ray_fair.node.task import Task
from tests.oracles import edge_attacks
from tests.oracles.nifa import ReferenceInjection, ReferenceUncertainty
from tests.oracles.text_decoder import REFERENCE_DECODERS
from tests.oracles.victims import REFERENCES

PHASE_FIELDS = ("m_epochs", "d_epochs", "c_epochs", "g_epochs")
# On a CPU, the time of a loop over masks is scaled from this many masks.
CPU_MASK_COUNT = 2
# G-FairAttack's reference holds several tensors of 10,000 floats per node with a group.
MAX_CPU_DENSITY_NODE_COUNT = 10_000


@dataclass(frozen=True)
class PlainTiming:
    seconds_per_run: float
    is_lower_bound: bool = False


class PlainTimer:
    """Each step is repeated for `min_seconds`. Set-up is shared by `seed_count` runs."""

    def __init__(self, runner, seed_count, min_seconds):
        self.runner, self.seed_count, self.min_seconds = runner, seed_count, min_seconds
        self.backend = Backend(runner.context.device)
        self.is_cpu = runner.context.device == "cpu"
        # The first optimizer of a process imports torch's compiler.
        torch.optim.Adam([torch.zeros(1)])

    def measure(self, values, epoch_count):
        """Return a `PlainTiming`, or None if the reference does not fit in memory."""
        params = get_params(self.runner, values)
        if "decoder" in values:
            return PlainTiming(self.time_decoder(values["decoder"], params))
        task = Task.from_dataset(self.runner.dataset, 1, self.backend)
        if "model" in values:
            return PlainTiming(self.time_model(values["model"], task, params, epoch_count))
        if hasattr(params, "rounds"):
            return PlainTiming(self.time_nifa(task, params))
        return self.time_surrogates(values["attack"], task, params)

    def time_step(self, run_step):
        """Return the mean seconds of `run_step`, after a call that warms it up."""
        run_step()
        call_count = 1
        while True:
            elapsed_seconds = measure_seconds(
                lambda repeat_count=call_count: [run_step() for _ in range(repeat_count)],
                warm_up=False,
            )
            if elapsed_seconds >= self.min_seconds / 2:
                return elapsed_seconds / call_count
            call_count = math.ceil(call_count * self.min_seconds / max(elapsed_seconds, 1e-6))

    def time_setup(self, create_object):
        """Return the result of `create_object`, and one run's share of its seconds."""
        results = []
        elapsed_seconds = measure_seconds(lambda: results.append(create_object()))
        return results[-1], elapsed_seconds / self.seed_count

    def time_loop(self, run_steps, step_count):
        """Return the seconds of `run_steps(step_count)`, from two shorter calls."""
        short_count, long_count = (1, 3) if self.is_cpu else (2, 22)
        short_seconds, long_seconds = (
            self.time_step(partial(run_steps, count)) for count in (short_count, long_count)
        )
        step_seconds = max(0, long_seconds - short_seconds) / (long_count - short_count)
        setup_seconds = max(0, short_seconds - short_count * step_seconds)
        return setup_seconds / self.seed_count + step_count * step_seconds

    def time_model(self, name, task, params, epoch_count):
        mask_factor = 1
        if self.is_cpu and hasattr(params, "masks"):
            mask_factor = params.masks / CPU_MASK_COUNT
            params = params.model_copy(update={"masks": CPU_MASK_COUNT})
        model, total_seconds = self.time_setup(partial(REFERENCES[name], task, params, "strict", 1))

        def run_pretraining(step_count):
            model.params = params.model_copy(update={"estimator_epochs": step_count})
            model.pretrain()

        if hasattr(params, "estimator_epochs"):
            total_seconds += self.time_loop(run_pretraining, params.estimator_epochs)
        else:
            total_seconds += self.time_setup(model.pretrain)[1]

        def compute_validation_metrics(logits):
            if params.selection == "accuracy":
                return (logits.argmax(1) == task.val.truth.labels).float().mean().item()
            return torch.stack(
                list(compute_node_metrics(logits, task.val.truth, "strict").values())
            ).tolist()

        def time_epoch(phase_counts):
            model.params = params.model_copy(update=phase_counts)
            return self.time_step(partial(model.train_epoch, compute_validation_metrics))

        full_phase_counts = params.model_dump(include=set(PHASE_FIELDS))
        if self.is_cpu and full_phase_counts:
            # A whole epoch can take a minute, so its phases are shortened by a common factor.
            factor = math.gcd(*full_phase_counts.values())
            overhead_seconds = time_epoch(dict.fromkeys(full_phase_counts, 0))
            shortened_seconds = time_epoch(
                {field: count // factor for field, count in full_phase_counts.items()}
            )
            epoch_seconds = overhead_seconds + factor * max(0, shortened_seconds - overhead_seconds)
        else:
            epoch_seconds = time_epoch({})
        scoring_seconds = self.time_step(partial(model.predict, model.data))
        return total_seconds + mask_factor * (epoch_count * epoch_seconds + scoring_seconds)

    def time_decoder(self, name, params):
        dataset, split = (
            self.runner.dataset,
            get_link_split(self.runner.get_output(self.runner.data), 1),
        )

        def create_decoder():
            features = self.backend.to_tensor(dataset.features)
            return REFERENCE_DECODERS[name](
                features, split.train_edges, dataset.sensitive, params
            ).to(features)

        decoder, setup_seconds = self.time_setup(create_decoder)

        def fit_decoder(epoch_count):
            decoder.params = params.model_copy(update={"epochs": epoch_count})
            decoder.fit(split.val)

        return setup_seconds + self.time_loop(fit_decoder, params.epochs)

    def time_nifa(self, task, params):
        rng, graph = np.random.default_rng(1), task.graph
        candidates = [np.flatnonzero(graph.sensitive == group) for group in (0, 1)]
        structure = connect_injected_nodes(graph, candidates, params.nodes, params.degree, rng)
        settings = params.model_dump(include={"alpha", "beta", "hidden", "lr"})
        injection, total_seconds = self.time_setup(
            partial(ReferenceInjection, task, structure, rng, **settings)
        )
        steps_per_call = 1 if self.is_cpu else 10
        for run_steps in (injection.train_surrogate, injection.train_features):
            step_seconds = self.time_step(partial(run_steps, steps_per_call)) / steps_per_call
            total_seconds += params.rounds * params.steps * step_seconds
        if hasattr(params, "uncertainty_steps"):
            sample_count = CPU_MASK_COUNT if self.is_cpu else params.samples
            reduced_params = params.model_copy(update={"samples": sample_count})
            model = ReferenceUncertainty(graph, task.train, reduced_params, rng, self.backend)
            step_seconds = self.time_step(model.train_step) * params.samples / sample_count
            total_seconds += params.uncertainty_steps * step_seconds
        return total_seconds

    def time_surrogates(self, name, task, params):
        """Return the `PlainTiming` of attack `name`'s surrogates, or None if too large.

        The references search for edges in dense N × N matrices, so that time is excluded.
        """
        rng = np.random.default_rng(1)
        grouped_count = (task.graph.sensitive >= 0).sum()
        if name == "gfair" and self.is_cpu and grouped_count > MAX_CPU_DENSITY_NODE_COUNT:
            return None
        # FATE trains three surrogates of nearly FA-GNN's shape.
        train_surrogate, surrogate_count = {
            "fagnn": (
                lambda short_params: edge_attacks.predict_fagnn_labels(task, short_params, rng),
                1,
            ),
            "fate": (
                lambda short_params: edge_attacks.predict_fagnn_labels(task, short_params, rng),
                3,
            ),
            "gfair": (
                lambda short_params: list(
                    edge_attacks.iterate_gfair_surrogates(task, short_params, rng, False)
                ),
                1,
            ),
        }[name]
        elapsed_seconds = self.time_loop(
            lambda step_count: train_surrogate(params.model_copy(update={"steps": step_count})),
            params.steps,
        )
        return PlainTiming(surrogate_count * elapsed_seconds, is_lower_bound=True)
