"""A model with a custom training loop: --set model=examples/my_loop.py:train_parity_gnn"""

from copy import deepcopy

import numpy as np
import torch
from my_gnn import MyGNN
from torch import Tensor
from torch.nn.functional import cross_entropy

from ray_fair.own import Fit, Graph, Task, tensors


def train_parity_gnn(task: Task, epochs: int = 200, lr: float = 0.01, penalty: float = 1.0) -> Fit:
    """Minimize the cross-entropy plus `penalty` times the gap between groups' mean predictions."""
    x, edge_index = tensors(task.graph, task.backend)
    train, val = task.train, task.val
    module = MyGNN(x.shape[1], train.truth.classes).to(x.device)
    optimizer = torch.optim.Adam(module.parameters(), lr)
    group_masks = [train.truth.groups == g for g in train.truth.groups.unique() if g >= 0]

    accuracies: list[float] = []
    for epoch in range(epochs):
        output = module.train()(x, edge_index)[train.nodes]
        means = torch.stack([output[mask].softmax(1).mean(0) for mask in group_masks])
        parity_gap = (means - means.mean(0)).abs().sum()
        optimizer.zero_grad()
        (cross_entropy(output, train.truth.labels) + penalty * parity_gap).backward()
        optimizer.step()

        with torch.no_grad():
            predicted = module.eval()(x, edge_index)[val.nodes].argmax(1)
        accuracy = (predicted == val.truth.labels).float().mean().item()
        if accuracy > max(accuracies, default=-1):
            best_module, best_epoch = deepcopy(module), epoch
        accuracies.append(accuracy)

    def compute_logits(graph: Graph, nodes: np.ndarray) -> Tensor:
        return best_module(*tensors(graph, task.backend))[nodes]

    return Fit(logits=compute_logits, epoch=best_epoch, curves={"val_accuracy": accuracies})
