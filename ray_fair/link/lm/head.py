"""The link head, which every fine-tuning stage trains together with its language model."""

import numpy as np
import torch
from torch import Tensor, nn

from ray_fair.core.stages import Arrays
from ray_fair.link.lm.dropout import FastDropout

HEAD_ARRAY_PREFIX = "head."
_PAIRS_PER_PASS = 4096


class LinkHead(nn.Module):
    """A two-layer perceptron on the elementwise product of two nodes' embeddings."""

    def __init__(self, hidden_size: int, device: str = "cpu") -> None:
        super().__init__()
        self.hidden = nn.Linear(hidden_size, hidden_size, device=device)
        self.dropout = FastDropout(0.2)
        self.out = nn.Linear(hidden_size, 1, device=device)

    def forward(self, embeddings: Tensor, endpoints: Tensor) -> Tensor:
        """Return a logit for each row of `endpoints` (pairs, 2), which indexes `embeddings`."""
        first, second = (embeddings.index_select(0, nodes) for nodes in endpoints.unbind(1))
        return self.out(self.dropout(self.hidden(first * second).relu())).squeeze(1)

    @torch.no_grad()
    def score_pairs(self, embeddings: Tensor, endpoints: np.ndarray) -> np.ndarray:
        """Return the logits of `forward` for any number of pairs, without gradients."""
        chunks = torch.tensor(endpoints, device=embeddings.device).split(_PAIRS_PER_PASS)
        return torch.cat([self(embeddings, chunk) for chunk in chunks]).cpu().numpy()

    def to_arrays(self) -> dict[str, np.ndarray]:
        weights = self.state_dict().items()
        return {HEAD_ARRAY_PREFIX + name: weight.cpu().numpy().copy() for name, weight in weights}

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> LinkHead:
        head = cls(len(arrays[f"{HEAD_ARRAY_PREFIX}hidden.bias"]), device="meta")
        weights = {
            name: torch.tensor(arrays[HEAD_ARRAY_PREFIX + name]) for name in head.state_dict()
        }
        head.load_state_dict(weights, assign=True)
        return head.eval()
