"""Records a run of a node model, and replays its initial weights and noise in the reference."""

from collections import defaultdict, deque
from contextlib import contextmanager
from copy import deepcopy
from unittest import mock

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch_geometric.nn import GATConv, GCNConv, SAGEConv

from ray_fair.nn.dropout import Dropout
from ray_fair.node.graph import Graph
from ray_fair.node.models.catalog import VICTIMS
from ray_fair.node.models.fairvgnn import MaskGenerator
from ray_fair.node.training import create_model
from ray_fair.training.optimizer import BatchedAdam
from ray_fair.training.trainer import Trainer
from tests.node.models.helpers import inject_nodes, train_runs
from tests.oracles import fair_victims
from tests.oracles.victims import REFERENCES
from tests.training_checks import disable_capture

# For each PyG parameter: ray_fair's name, and the conversion from ray_fair's layout.
_CONVOLUTION_CONVERSIONS = {"lin.weight": ("weight", torch.t), "bias": ("bias", torch.clone)}
_CONVERSIONS = {
    nn.Linear: {"weight": ("weight", torch.t), "bias": ("bias", torch.clone)},
    nn.LayerNorm: {"weight": ("weight", torch.clone), "bias": ("bias", torch.clone)},
    GCNConv: _CONVOLUTION_CONVERSIONS,
    GATConv: {
        **_CONVOLUTION_CONVERSIONS,
        "att_src": ("attention", lambda matrix: matrix[None, None, :, 0]),
        "att_dst": ("attention", lambda matrix: matrix[None, None, :, 1]),
    },
    SAGEConv: {
        "lin_r.weight": ("root_linear.weight", torch.t),
        "lin_l.weight": ("neighbour_linear.weight", torch.t),
        "lin_l.bias": ("root_linear.bias", torch.clone),
    },
    fair_victims.MaskGenerator: {"logits": ("logits", torch.t)},
}


def match_parameters(reference, model):
    """Return (reference parameter, name in `model`, conversion) for all parameters of both."""
    matches = [
        (layer.get_parameter(reference_name), f"{prefix}.{name}", convert)
        for prefix, layer in reference.named_modules()
        for reference_name, (name, convert) in _CONVERSIONS.get(type(layer), {}).items()
    ]
    assert len(matches) == len(list(reference.parameters()))
    assert {name for _, name, _ in matches} == dict(model.named_parameters()).keys()
    return matches


class RecordedNoise:
    """The dropout masks and Gumbel noise of one run, in the order of their use."""

    def __init__(self):
        self.dropout_masks, self.logistic_draws = deque(), deque()

    @torch.no_grad()
    def record_draw(self, layer, arguments):
        if isinstance(layer, MaskGenerator):
            self.logistic_draws.append(arguments[0][0].clone())
        elif isinstance(layer, Dropout) and layer.training and layer.rate:
            x = arguments[0]
            nodes = arguments[1] if isinstance(x, Tensor) else x.nodes
            # Restore the generator's state afterwards, so that the layer draws the same mask.
            (generator,) = layer.generators.generators
            state = generator.get_state()
            dropped_out = layer.forward(torch.ones_like(x) if isinstance(x, Tensor) else x, nodes)
            generator.set_state(state)
            if not isinstance(dropped_out, Tensor):
                dropped_out = dropped_out.project(
                    nodes.backend.to_tensor(np.eye(x.channel_count))[None]
                )
            self.dropout_masks.append((nodes.indices[0], dropped_out[0, : nodes.counts[0]] != 0))

    def apply_dropout(self, x, rate):
        """Apply the next mask. Rows outside the receptive field have none, and are set to 0."""
        nodes, is_kept = self.dropout_masks.popleft()
        mask = torch.zeros_like(x)
        mask[nodes] = is_kept.to(x)
        return x * mask / (1 - rate)

    def draw_gumbel(self, logits, mask_count):
        """Return the next noise. A two-column softmax depends only on the columns' difference."""
        difference = self.logistic_draws.popleft()
        assert len(difference) == mask_count
        return torch.stack([difference, torch.zeros_like(difference)], -1)


@contextmanager
def record_gradients():
    """Yield each parameter's gradient at each Adam step, by name, filled in on exit.

    Adam is invariant to a gradient's scale, so equal weights would not prove equal gradients.
    """
    gradients_by_parameter, gradients_by_name, original_step = (
        defaultdict(list),
        {},
        BatchedAdam.step,
    )

    def record_gradients_and_step(optimizer, parameters):
        for parameter in parameters:
            if parameter.grad is not None:
                gradients_by_parameter[parameter].append(parameter.grad[0].clone())
        original_step(optimizer, parameters)

    with (
        mock.patch.object(BatchedAdam, "step", record_gradients_and_step),
        mock.patch("ray_fair.node.training.Trainer", wraps=Trainer) as trainer_class,
    ):
        yield gradients_by_name
    model = trainer_class.call_args.args[0]
    gradients_by_name |= {
        name: gradients_by_parameter[parameter] for name, parameter in model.named_parameters()
    }


def train_reference(reference):
    """Return the losses, each epoch's validation logits and state, and all gradients."""
    validations, gradients = [], defaultdict(list)

    def record_step(optimizer, arguments, keywords):
        for parameter in optimizer.param_groups[0]["params"]:
            gradients[parameter].append(parameter.grad.clone())

    def record_validation(logits):
        validations.append((logits, deepcopy(reference.state_dict())))

    with register_optimizer_step_pre_hook(record_step):
        reference.pretrain()
        losses = [reference.train_epoch(record_validation) for _ in range(reference.params.epochs)]
    return losses, validations, gradients


def assert_equals_reference(name, run, protocol="strict", rtol=1e-8, atol=1e-10):
    """Compare every gradient, the curves, and the selected epoch's outputs on three graphs."""

    def assert_close(actual, expected, label):
        torch.testing.assert_close(
            actual, expected, rtol=rtol, atol=atol, msg=lambda text: f"{label}: {text}"
        )

    task, noise = run.task, RecordedNoise()
    with (
        disable_capture(),
        register_module_forward_pre_hook(noise.record_draw),
        record_gradients() as gradients,
    ):
        (fit,) = train_runs(name, [run], protocol)

    initial_model = create_model(VICTIMS[name].load_entry(), run)
    reference = REFERENCES[name](task, run.params, protocol, run.seed)
    reference.noise, matches = noise, match_parameters(reference, initial_model)
    for parameter, parameter_name, convert in matches:
        parameter.data.copy_(convert(initial_model.get_parameter(parameter_name).detach()))
    losses, validations, expected_gradients = train_reference(reference)
    assert not noise.dropout_masks
    assert not noise.logistic_draws

    for parameter, parameter_name, convert in matches:
        # With beta == 0 the adversary cannot affect the model, and ray_fair does not train it.
        if not (parameter_name.startswith("adversary.") and run.params.beta == 0):
            actual = list(map(convert, gradients[parameter_name]))
            assert_close(actual, expected_gradients[parameter], parameter_name)
    if losses[0] is not None:
        assert_close(fit.curves["train_loss"], torch.stack(losses).tolist(), "train_loss")
    is_correct = torch.stack(
        [logits.argmax(1) == task.val.truth.labels for logits, _ in validations]
    )
    accuracies = is_correct.double().mean(1).tolist()
    assert_close(fit.curves["val_accuracy"], accuracies, "val_accuracy")
    if run.params.selection == "accuracy":
        assert fit.epoch == accuracies.index(max(accuracies))

    reference.load_state_dict(validations[fit.epoch][1])
    for graph in (task.graph, remove_injected_nodes(task.graph), inject_nodes(task.graph, seed=9)):
        nodes = np.arange(len(graph))[::-3].copy()
        logits, hidden = reference.predict(reference.convert_graph(graph))
        # Logits are defined up to a constant per node.
        actual = fit.logits(graph, nodes).log_softmax(1)
        assert_close(actual, logits[nodes].log_softmax(1), "logits")
        if hidden is None:
            assert fit.hidden is None
        else:
            assert_close(fit.hidden(graph, nodes), hidden[nodes], "hidden")


def remove_injected_nodes(graph):
    node_count = len(graph) - len(graph.serves)
    return Graph(
        features=graph.features[:node_count],
        edges=graph.edges[graph.edges[:, 1] < node_count],
        sensitive=graph.sensitive[:node_count],
        serves=graph.serves[:0],
    )
