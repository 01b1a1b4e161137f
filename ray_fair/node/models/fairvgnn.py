"""FairVGNN (Wang et al. 2022) with its GCN encoder."""

from collections.abc import Sequence

import torch
from scipy import sparse
from torch import Tensor, nn

from ray_fair.nn.blocks import Block
from ray_fair.nn.conv import GCNConv
from ray_fair.nn.dropout import Dropout
from ray_fair.nn.features import ConstantFeatures
from ray_fair.nn.linear import Linear, LinearMap, prepend_zero_logit
from ray_fair.nn.losses import binary_cross_entropy_gradient_only, confusion_loss_gradient_only
from ray_fair.nn.module import BatchedModule, make_hyperparameter
from ray_fair.node.batch import TrainingBatch
from ray_fair.node.graph import Graph
from ray_fair.node.model import NodeModel
from ray_fair.training.trainer import Trainer


class MaskGenerator(BatchedModule):
    """Samples `mask_count` feature masks by Gumbel softmax over two logits per feature."""

    def __init__(self, in_channels: int, mask_count: int) -> None:
        super().__init__()
        self.logits = nn.Parameter(nn.init.xavier_uniform_(torch.empty(2, in_channels)))
        self.mask_count = mask_count

    def draw_noise(self, draw_count: int) -> Sequence[Tensor]:
        """Return `draw_count` inputs for `forward`, each with shape (runs, masks, features).

        The noise is logistic, which is the distribution of the difference of two Gumbel samples.
        """
        uniform = self.generators.draw_uniform(draw_count, self.mask_count, self.logits.shape[-1])
        return uniform.to(self.logits.dtype).logit_().unbind(1)

    def forward(self, noise: Tensor) -> Tensor:
        """Return soft masks with shape (runs, masks, features)."""
        keep_logits, drop_logits = self.logits.chunk(2, 1)
        return (keep_logits - drop_logits + noise).sigmoid()


class FairVGNN(NodeModel):
    """A linear GCN on adversarially masked features. `FairVGNNParams` describes the arguments."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        hidden: int,
        masks: int,
        eps: float,
        density: float,
        dropout: float,
        d_epochs: int,
        c_epochs: int,
        g_epochs: int,
    ) -> None:
        super().__init__(hop_count=1)
        self.generator = MaskGenerator(in_channels, masks)
        self.encoder = GCNConv(in_channels, hidden)
        nn.init.uniform_(self.encoder.weight, -(in_channels**-0.5), in_channels**-0.5)
        self.classifier, self.discriminator = Linear(hidden, 1), Linear(hidden, 1)
        self.dropout = Dropout(dropout)
        self.eps, self.density = make_hyperparameter(eps), make_hyperparameter(density)
        self.d_epochs, self.c_epochs, self.g_epochs = d_epochs, c_epochs, g_epochs
        # The logits are linear in the mask, so their mean over hard masks needs the mean mask only.
        self.mean_hard_mask = nn.Buffer(torch.ones(1, in_channels))

    def get_adjacency(self, graph: Graph) -> sparse.csr_array:
        return graph.propagation_with_all_loops

    def compute_logits(
        self, x: ConstantFeatures, blocks: Sequence[Block], masks: Tensor, head: LinearMap
    ) -> Tensor:
        """Return `head(encoder(x * mask))` for each mask, with shape (runs, nodes, masks).

        `masks` has shape (runs, masks, features). The encoder is linear, so it is composed with
        `head`, and the masks are applied to the weights instead of the features.
        """
        weight, bias = self.encoder.get_map().compose(head)
        assert bias is not None
        masked_map = LinearMap((masks * weight.mT).mT, bias.expand(masks.shape[:2]))
        return masked_map(self.dropout(blocks[0].aggregate(x)))

    def forward(self, x: ConstantFeatures, blocks: Sequence[Block]) -> Tensor:
        return prepend_zero_logit(
            self.compute_logits(x, blocks, self.mean_hard_mask, self.classifier.get_map())
        )

    def train_epoch(self, batch: TrainingBatch, trainer: Trainer) -> None:
        """Run the discriminator, classifier and generator steps, clip the weights, and validate."""
        nodes, train = batch.all_nodes, batch.train
        epoch_noise, *step_noises, final_noise = self.generator.draw_noise(self.g_epochs + 2)
        masks = self.generator(epoch_noise).detach()

        for _ in range(self.d_epochs):
            logits = self.compute_logits(*nodes.inputs, masks, self.discriminator.get_map())
            loss = binary_cross_entropy_gradient_only(
                logits, nodes.groups, nodes.known_group_weights
            )
            trainer.minimize(loss, self.encoder, self.discriminator)

        for _ in range(self.c_epochs):
            logits = self.compute_logits(*train.inputs, masks, self.classifier.get_map())
            loss = binary_cross_entropy_gradient_only(logits, train.labels, train.weights)
            trainer.minimize(loss, self.encoder, self.classifier)

        for noise in step_noises:
            step_masks = self.generator(noise)
            logits = self.compute_logits(
                *nodes.inputs, step_masks, self.discriminator.get_map().detach()
            )
            penalty = self.density * (step_masks - 1).square().mean((1, 2))
            loss = confusion_loss_gradient_only(logits, nodes.weights) + penalty
            trainer.minimize(loss, self.encoder, self.generator)

        with torch.no_grad():
            bounds = (self.eps[:, None] * masks.mean(1))[..., None]
            self.encoder.weight.clamp_max_(bounds).clamp_min_(-bounds)
            self.mean_hard_mask.copy_(self.generator(final_noise).gt_(0.5).mean(1, keepdim=True))
        self.validate(batch, trainer)
