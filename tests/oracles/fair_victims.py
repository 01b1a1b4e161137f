"""Reference FairGNN, FairVGNN and FairSIN in plain PyG, with every hidden layer materialized."""

from copy import deepcopy

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.functional import binary_cross_entropy_with_logits as bce
from torch_geometric.utils import scatter, spmm

from ray_fair.core.seeds import create_rng
from tests.oracles.node_models import take_gradient_step
from tests.oracles.plain_victims import PlainModel, create_attention_layer, create_gcn_layer


def to_class_logits(scores):
    return torch.cat([torch.zeros_like(scores), scores], 1)


class BinaryModel(PlainModel):
    """A binary classifier with one logit per node, validated at the end of each epoch."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.labels = self.task.train.truth.labels.to(self.data.x)
        self.groups = self.data.groups.to(self.data.x)
        self.known_group_nodes = (self.groups >= 0).nonzero()[:, 0]
        self.known_group_train_nodes = self.train_nodes[self.groups[self.train_nodes] >= 0]

    def compute_label_loss(self, scores):
        return bce(scores[self.train_nodes, 0], self.labels)

    def compute_group_loss(self, scores, nodes):
        return bce(scores[nodes, 0], self.groups[nodes])

    def train_epoch(self, validate):
        self.run_training_steps()
        validate(self.predict(self.data)[0][self.val_nodes])


class FairGNN(BinaryModel):
    def create_layers(self):
        hidden = self.params.hidden
        shapes = self.get_layer_shapes(hidden)
        self.convs = nn.ModuleList(create_attention_layer(*shape) for shape in shapes)
        self.norms = nn.ModuleList(nn.LayerNorm(hidden) for _ in shapes[2:])
        for conv in self.convs if self.norms else ():
            nn.init.kaiming_normal_(conv.lin.weight)
        self.classifier, self.adversary = nn.Linear(hidden, 1), nn.Linear(hidden, 1)
        self.estimator = nn.ModuleDict(
            {
                "conv1": create_gcn_layer(self.in_channels, hidden),
                "conv2": create_gcn_layer(hidden, hidden),
                "head": nn.Linear(hidden, 1),
            }
        )

    def create_optimizers(self):
        self.adam = self.create_adam(self.convs, self.norms, self.classifier)
        self.adversary_adam = self.create_adam(self.adversary)
        self.estimator_adam = self.create_adam(self.estimator)

    def encode_for_estimator(self):
        return self.estimator.conv1(self.data.x, self.data.normalized_adjacency).relu()

    def estimate_groups(self, hidden):
        return self.estimator.head(self.estimator.conv2(hidden, self.data.normalized_adjacency))

    def pretrain(self):
        best_correct_count = -1
        for epoch in range(self.params.estimator_epochs):
            scores = self.estimate_groups(self.apply_dropout(self.encode_for_estimator()))
            take_gradient_step(
                self.compute_group_loss(scores, self.known_group_train_nodes), self.estimator_adam
            )
            if epoch % 10 == 0:
                with torch.no_grad():
                    scores = self.estimate_groups(self.encode_for_estimator())[self.val_nodes, 0]
                correct_count = ((scores > 0) == self.task.val.truth.groups).sum()
                if correct_count > best_correct_count:
                    best_correct_count, best_state = (
                        correct_count,
                        deepcopy(self.estimator.state_dict()),
                    )
        self.estimator.load_state_dict(best_state)
        self.estimator_hidden = self.encode_for_estimator().detach()

    def forward(self, data):
        x = self.convs[0](self.apply_dropout(data.x), data.edge_index)
        x = F.gelu(x) if self.norms else F.elu(x)
        for conv, norm in zip(self.convs[1:-1], self.norms, strict=True):
            x = x + F.gelu(norm(conv(self.apply_dropout(x), data.edge_index)))
        hidden = self.convs[-1](self.apply_dropout(x), data.edge_index)
        return to_class_logits(self.classifier(hidden)), hidden

    def run_training_steps(self):
        with torch.no_grad():
            groups = self.estimate_groups(self.apply_dropout(self.estimator_hidden))[:, 0].sigmoid()
        groups[self.known_group_train_nodes] = self.groups[self.known_group_train_nodes]
        logits, hidden = self(self.data)
        probabilities = logits[:, 1].sigmoid()
        covariance = ((groups - groups.mean()) * (probabilities - probabilities.mean())).mean()
        loss = (
            self.compute_label_loss(logits[:, 1:])
            + self.params.alpha * covariance.abs()
            - self.params.beta * bce(self.adversary(hidden)[:, 0], groups)
        )
        take_gradient_step(loss, self.adam)
        take_gradient_step(bce(self.adversary(hidden.detach())[:, 0], groups), self.adversary_adam)


class LinearEncoderModel(BinaryModel):
    """The encoder, classifier and discriminator that FairVGNN and FairSIN share."""

    with_injected_loops = True

    def create_layers(self):
        hidden, bound = self.params.hidden, self.in_channels**-0.5
        self.encoder = create_gcn_layer(self.in_channels, hidden)
        nn.init.uniform_(self.encoder.lin.weight, -bound, bound)
        self.classifier, self.discriminator = nn.Linear(hidden, 1), nn.Linear(hidden, 1)

    def create_optimizers(self, is_decayed):
        self.encoder_adam, self.classifier_adam, self.discriminator_adam = (
            self.create_adam(module, is_decayed=is_decayed)
            for module in (self.encoder, self.classifier, self.discriminator)
        )

    def apply_propagated_dropout(self, data):
        """Return ÂX after dropout, or None if dropout is inactive."""
        if self.training and self.params.dropout:
            return self.apply_dropout(spmm(data.normalized_adjacency, data.x))
        return None


class MaskGenerator(nn.Module):
    def __init__(self, in_channels):
        super().__init__()
        self.logits = nn.Parameter(nn.init.xavier_uniform_(torch.empty(in_channels, 2)))


class FairVGNN(LinearEncoderModel):
    def create_layers(self):
        super().create_layers()
        self.generator = MaskGenerator(self.in_channels)
        self.hard_masks = nn.Buffer(torch.ones(self.params.masks, self.in_channels))

    def create_optimizers(self):
        super().create_optimizers(is_decayed=True)
        self.generator_adam = self.create_adam(self.generator)

    def draw_masks(self):
        logits = self.generator.logits
        return (logits + self.noise.draw_gumbel(logits, self.params.masks)).softmax(-1)[..., 0]

    def compute_scores(self, data, masks, head):
        if (dropped := self.apply_propagated_dropout(data)) is None:
            return [head(self.encoder(data.x * mask, data.normalized_adjacency)) for mask in masks]
        return [head(self.encoder.lin(dropped * mask) + self.encoder.bias) for mask in masks]

    def forward(self, data):
        scores = self.compute_scores(data, self.hard_masks, self.classifier)
        return to_class_logits(torch.stack(scores).mean(0)), None

    def run_training_steps(self):
        params, data, masks = self.params, self.data, self.draw_masks().detach()
        for _ in range(params.d_epochs):
            scores = self.compute_scores(data, masks, self.discriminator)
            loss = sum(self.compute_group_loss(score, self.known_group_nodes) for score in scores)
            take_gradient_step(loss / len(masks), self.discriminator_adam, self.encoder_adam)
        for _ in range(params.c_epochs):
            scores = self.compute_scores(data, masks, self.classifier)
            loss = sum(map(self.compute_label_loss, scores))
            take_gradient_step(loss / len(masks), self.classifier_adam, self.encoder_adam)
        for _ in range(params.g_epochs):
            step_masks = self.draw_masks()
            scores = torch.stack(self.compute_scores(data, step_masks, self.discriminator))
            penalty = params.density * (step_masks - 1).square().mean()
            loss = (scores.sigmoid() - 0.5).square().mean() + penalty
            take_gradient_step(loss, self.generator_adam, self.encoder_adam)
        with torch.no_grad():
            bounds = params.eps * masks.mean(0)
            self.encoder.lin.weight.clamp_(-bounds, bounds)
            self.hard_masks.copy_(self.draw_masks() > 0.5)


class FairSIN(LinearEncoderModel):
    def create_layers(self):
        super().create_layers()
        hidden = self.params.hidden
        self.estimator = nn.ModuleDict(
            {
                "lin1": nn.Linear(self.in_channels, hidden),
                "lin2": nn.Linear(hidden, hidden),
                "lin3": nn.Linear(hidden, self.in_channels),
            }
        )

    def create_optimizers(self):
        super().create_optimizers(is_decayed=False)
        self.estimator_adam = self.create_adam(self.estimator)

    def pretrain(self):
        data = self.data
        endpoint_groups = data.groups[data.edge_index]
        is_inter_group = (
            endpoint_groups[0] != endpoint_groups[1]
            if self.protocol == "paper"
            else endpoint_groups.sum(0) == 1
        )
        sources, targets = data.edge_index[:, is_inter_group]
        means = scatter(data.x[sources], targets, dim_size=len(data.x), reduce="mean")
        nodes = create_rng(self.seed, "victim", "fitted").permutation(
            targets.unique().cpu().numpy()
        )
        regression_nodes = np.sort(nodes[: int(0.9 * len(nodes))])
        self.inputs, self.targets = data.x[regression_nodes], means[regression_nodes]

    def estimate_neighbours(self, x):
        return self.estimator.lin3(self.estimator.lin2(self.estimator.lin1(x).relu()).relu())

    def compute_offsets(self, data):
        return self.params.delta * self.estimate_neighbours(data.x)

    def encode_nodes(self, data, offsets):
        """Return the hidden states. Dropout applies to ÂX, not to the propagated `offsets`."""
        if (dropped := self.apply_propagated_dropout(data)) is None:
            return self.encoder(data.x + offsets, data.normalized_adjacency)
        return self.encoder.lin(dropped) + self.encoder(offsets, data.normalized_adjacency)

    def forward(self, data):
        offsets = 0 if self.protocol == "paper" else self.compute_offsets(data)
        return to_class_logits(self.classifier(self.encode_nodes(data, offsets))), None

    def run_training_steps(self):
        params, data = self.params, self.data
        for _ in range(params.m_epochs):
            take_gradient_step(
                F.mse_loss(self.estimate_neighbours(self.inputs), self.targets), self.estimator_adam
            )
        with torch.no_grad():
            offsets = self.compute_offsets(data)
        for _ in range(params.c_epochs):
            loss = self.compute_label_loss(self.classifier(self.encode_nodes(data, offsets)))
            take_gradient_step(loss, self.encoder_adam, self.classifier_adam)
        for _ in range(params.d_epochs):
            scores = self.discriminator(self.encode_nodes(data, self.compute_offsets(data)))
            loss = self.compute_group_loss(scores, self.known_group_nodes)
            take_gradient_step(
                loss, self.encoder_adam, self.discriminator_adam, self.estimator_adam
            )
