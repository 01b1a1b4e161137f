"""An ordinary PyG module: --set model=examples/my_gnn.py:MyGNN"""

from torch import Tensor, nn
from torch_geometric.nn import SAGEConv


class MyGNN(nn.Module):
    def __init__(
        self, in_channels: int, out_channels: int, hidden: int = 64, dropout: float = 0.2
    ) -> None:
        super().__init__()
        self.conv1 = SAGEConv(in_channels, hidden)
        self.dropout = nn.Dropout(dropout)
        self.conv2 = SAGEConv(hidden, out_channels)

    def forward(self, x: Tensor, edge_index: Tensor) -> Tensor:
        return self.conv2(self.dropout(self.conv1(x, edge_index).relu()), edge_index)
