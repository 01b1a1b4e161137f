"""A language model with its link head and its data, as every fine-tuning stage uses it."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.errors import RunError
from ray_fair.core.registry import Protocol
from ray_fair.core.seeds import derive_seed
from ray_fair.core.stages import Arrays, StageContext, StageOutput
from ray_fair.data.dataset import Dataset
from ray_fair.link.lm.encoder import TextEncoder
from ray_fair.link.lm.head import LinkHead
from ray_fair.link.lm.loading import enable_tuning, get_tuned_modules, load_model, tokenize_texts
from ray_fair.link.lm.params import TunedParams
from ray_fair.link.lm.resolution import LanguageModelSource
from ray_fair.link.splits import get_link_split
from ray_fair.nn.random import fork_seeded_rng


def get_node_texts(data: StageOutput) -> tuple[str, ...]:
    """Return the node texts in the output of a dataset stage."""
    return Dataset.from_arrays(data.arrays).texts or ()


@lru_cache(maxsize=1)
def tokenize_dataset(data: StageOutput, source: LanguageModelSource, max_length: int) -> Arrays:
    return tokenize_texts(source, get_node_texts(data), max_length)


def get_trainable_weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


@torch.no_grad()
def load_weights(model: nn.Module, weights: Arrays) -> None:
    """Copy `weights` into the trainable parameters of `model`.

    Raises:
        RunError: If `weights` lacks one of them.
    """
    for name, weight in get_trainable_weights(model).items():
        if name not in weights:
            raise RunError(
                f"The stage's trained weights lack {name}. Large weights are stored only if a "
                "later stage or an export needs them. Drop the stage and run it again."
            )
        weight.copy_(torch.tensor(weights[name]))


class LinkPredictor:
    """A language model, its link head and its pairs, built from a fine-tuning stage's arguments.

    Args:
        context: The context of the stage.
        stream_name: The name of the stage's random stream.
        data: The output of the dataset stage.
        lm_source: The pretrained model.
        lm: The model's identity, which is a stage setting only so that it enters the key.
        params: The fine-tuning parameters.
        protocol: Decides whether training negatives may be held-out pairs.
        split_seed: The seed of the edge split.
        seed: The seed of all other random draws.
        checkpointing: Whether to use gradient checkpointing.
        frozen_layers: The output of the `frozen_layers` stage, if there is one.
    """

    def __init__(
        self,
        context: StageContext,
        stream_name: str,
        *,
        data: StageOutput,
        lm_source: LanguageModelSource,
        lm: str,
        params: TunedParams,
        protocol: Protocol,
        split_seed: int,
        seed: int,
        checkpointing: bool,
        frozen_layers: StageOutput | None = None,
    ) -> None:
        self.context, self.params, self.protocol = context, params, protocol
        self.device = torch.device(context.device)
        self.seed = derive_seed(seed, stream_name)
        self.sensitive = data.arrays["sensitive"]
        split = get_link_split(data, split_seed)
        self.pairs, self.val = split.draw_pair_set(protocol, seed), split.val
        self.val_nodes: np.ndarray = np.unique(self.val.endpoints)

        self.model: Any = load_model(lm_source)
        with fork_seeded_rng(derive_seed(self.seed, "initialisation"), torch.device("cpu")):
            self.head = LinkHead(lm_source.hidden_size).to(self.device).eval()
            enable_tuning(self.model, params)
        if frozen_layers:
            tokens = frozen_layers.arrays
        else:
            tokens = tokenize_dataset(data, lm_source, params.max_length)
        self.encoder = TextEncoder(
            self.model,
            lm_source,
            tokens,
            self.device,
            precision=params.precision,
            checkpointing=checkpointing,
        )

    def load_parent(self, parent: StageOutput) -> Tensor:
        """Load an earlier stage's weights, and return its embeddings of `val_nodes`."""
        load_weights(self.model, parent.weights)
        self.head = LinkHead.from_arrays(parent.arrays).to(self.device)
        return torch.tensor(parent.arrays["embeddings"][self.val_nodes], device=self.device)

    def get_parameters(self) -> list[nn.Parameter]:
        """Return the trainable parameters of the model, then those of the head."""
        return [*get_trainable_weights(self.model).values(), *self.head.parameters()]

    def set_dropout(self, is_enabled: bool) -> None:
        for module in (*get_tuned_modules(self.model, self.params.train_layers), self.head):
            module.train(is_enabled)

    def compute_logits(self, endpoints: np.ndarray) -> Tensor:
        """Return the logits of `endpoints` (..., 2) from one pass that encodes each node once."""
        nodes, local_indices = np.unique(endpoints, return_inverse=True)
        local_endpoints = torch.from_numpy(local_indices.reshape(-1, 2)).to(self.device)
        return self.head(self.encoder(nodes), local_endpoints).view(endpoints.shape[:-1])

    def embed_validation_nodes(self) -> Tensor:
        return self.encoder.embed_nodes(self.val_nodes)

    def score_validation_pairs(self, val_embeddings: Tensor) -> np.ndarray:
        return self.head.score_pairs(
            val_embeddings, np.searchsorted(self.val_nodes, self.val.endpoints)
        )

    def create_output(self, val_embeddings: Tensor, metrics: dict[str, float]) -> StageOutput:
        """Return the stage output of the current weights, which computed `val_embeddings`."""
        embeddings = val_embeddings.new_empty(len(self.sensitive), self.encoder.hidden_size)
        other_nodes = np.setdiff1d(np.arange(len(embeddings)), self.val_nodes)
        embeddings[self.val_nodes] = val_embeddings
        embeddings[other_nodes] = self.encoder.embed_nodes(other_nodes)
        arrays = {
            "embeddings": embeddings.cpu().numpy(),
            "logits": self.head.score_pairs(embeddings, self.pairs.endpoints),
            **self.head.to_arrays(),
        }
        weights = {
            name: weight.detach().cpu().numpy()
            for name, weight in get_trainable_weights(self.model).items()
        }
        return StageOutput(arrays, metrics, weights)
