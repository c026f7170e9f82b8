"""A torch_geometric network, compiled, that classifies graphs."""

import torch
import torch.nn.functional as F
import torch_geometric as pyg

import flaxbridge as fb


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(
            [pyg.nn.GCNConv(4, 8), pyg.nn.GATConv(8, 4, heads=2), pyg.nn.SAGEConv(8, 2)]
        )

    def forward(self, batch):
        x = batch.x
        for layer in self.layers:
            x = layer(x.relu(), batch.edge_index)
        return pyg.nn.global_mean_pool(x, batch.batch)


def ring(nodes):
    edges = pyg.utils.to_undirected(torch.stack([torch.arange(nodes), torch.arange(nodes).roll(1)]))
    return pyg.data.Data(torch.randn(nodes, 4), edges, y=torch.tensor([nodes % 2]))


def losses(compile=fb.compile):
    torch.manual_seed(0)
    model, loader = compile(Classifier()), pyg.loader.DataLoader([ring(n) for n in range(3, 7)], batch_size=2)
    optimizer, found = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        for batch in loader:
            loss = F.cross_entropy(model(batch), batch.y)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
    return found


if __name__ == "__main__":
    print(losses())
