"""Groups texts into forward passes with little padding."""

from dataclasses import dataclass

import numpy as np
import torch
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from torch import Tensor

# oneDNN compiles a kernel for each new shape, so token counts are rounded up to a multiple of this.
_TOKEN_COUNT_MULTIPLE = 32


@dataclass(frozen=True)
class LengthBucket:
    """Consecutive texts of a pass that are padded to one length and share an attention call."""

    text_count: int
    length: int
    attention_mask: Tensor | None
    """Shape (texts, length): true except at padding. None if there is no padding."""


@dataclass(frozen=True)
class TokenLayout:
    """The tokens of one forward pass: its texts concatenated, the longest first."""

    token_indices: Tensor
    """The index of each token among all tokens of the dataset."""
    buckets: list[LengthBucket]
    trailing_padding_count: int
    """The number of padding tokens after the last bucket."""
    text_positions: Tensor
    """The position in this pass of each requested text."""

    def split_buckets(self, values: Tensor) -> list[Tensor]:
        """Split `values` (tokens, ...) into one view of shape (texts, length, ...) per bucket."""
        token_counts = [bucket.text_count * bucket.length for bucket in self.buckets]
        bucket_values = values.split([*token_counts, self.trailing_padding_count])[:-1]
        return [
            view.unflatten(0, (bucket.text_count, -1))
            for view, bucket in zip(bucket_values, self.buckets, strict=True)
        ]

    def join_buckets(self, bucket_values: list[Tensor]) -> Tensor:
        """Invert `split_buckets`, with zeros for the trailing padding."""
        flat = [values.flatten(0, 1) for values in bucket_values]
        return torch.cat(
            [*flat, flat[0].new_zeros(self.trailing_padding_count, *flat[0].shape[1:])]
        )

    def pool_tokens(self, states: Tensor) -> Tensor:
        """Return each text's mean of `states` (tokens, channels), in the requested text order."""
        means = []
        for bucket_states, bucket in zip(
            self.split_buckets(states.float()), self.buckets, strict=True
        ):
            if bucket.attention_mask is None:
                means.append(bucket_states.sum(1) / bucket.length)
            else:
                mask = bucket.attention_mask[..., None]
                means.append((bucket_states * mask).sum(1) / mask.sum(1))
        return torch.cat(means).index_select(0, self.text_positions)


def create_layout(
    starts: np.ndarray,
    lengths: np.ndarray,
    padding_index: int,
    max_padding: int,
    device: torch.device,
) -> TokenLayout:
    """Arrange texts in buckets of similar length.

    Args:
        starts: The index of each text's first token among all tokens of the dataset.
        lengths: The token count of each text.
        padding_index: The index of the padding token.
        max_padding: The maximum number of padding tokens after one text.
        device: The device of the layout's tensors.
    """
    order = np.argsort(-lengths, kind="stable")
    starts, lengths = starts[order], lengths[order]
    indices, buckets, first_index = [], [], 0
    while first_index < len(order):
        length = int(lengths[first_index])
        text_count = int(np.count_nonzero(lengths[first_index:] >= length - max_padding))
        members, offsets = slice(first_index, first_index + text_count), np.arange(length)
        is_token = offsets < lengths[members, None]
        indices.append(np.where(is_token, starts[members, None] + offsets, padding_index).ravel())
        mask = None if is_token.all() else torch.from_numpy(is_token).to(device)
        buckets.append(LengthBucket(text_count, length, mask))
        first_index += text_count
    trailing_padding_count = -sum(map(len, indices)) % _TOKEN_COUNT_MULTIPLE
    indices.append(np.full(trailing_padding_count, padding_index))
    token_indices = torch.from_numpy(np.concatenate(indices)).to(device)
    text_positions = torch.from_numpy(np.argsort(order)).to(device)
    return TokenLayout(token_indices, buckets, trailing_padding_count, text_positions)


def split_by_tokens(
    items: np.ndarray, token_counts: np.ndarray, token_budget: int
) -> list[np.ndarray]:
    """Split `items` into consecutive chunks of about `token_budget` tokens or fewer."""
    total_token_count = token_counts.sum()
    chunk_count = -(-total_token_count // token_budget)
    chunk_indices = (np.cumsum(token_counts) - token_counts) * chunk_count // total_token_count
    return np.split(items, np.flatnonzero(np.diff(chunk_indices)) + 1)


def split_micro_batches(
    examples: np.ndarray, lengths: np.ndarray, token_budget: int
) -> list[np.ndarray]:
    """Return the row indices of `examples` (examples, nodes) for each forward pass.

    Examples that share a node are adjacent, so a text is rarely encoded twice. `lengths` has the
    token count of every node of the dataset.
    """
    nodes, local_indices = np.unique(examples, return_inverse=True)
    local_indices = local_indices.reshape(examples.shape)
    edges = (local_indices[:, :-1].ravel(), local_indices[:, 1:].ravel())
    graph = coo_array((np.ones(len(edges[0])), edges), shape=(len(nodes), len(nodes)))
    _, components = connected_components(graph, directed=False)
    order = np.argsort(components[local_indices[:, 0]], kind="stable")
    first_examples = np.unique(local_indices[order], return_index=True)[1] // examples.shape[1]
    new_token_counts = np.bincount(first_examples, lengths[nodes], len(order)).astype(np.int64)
    return split_by_tokens(order, np.maximum(new_token_counts, 1), token_budget)
