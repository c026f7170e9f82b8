"""Architectures of torch_geometric, on a batch of two small graphs."""

import torch
from torch_geometric import nn as gnn

from tests.models.catalogue import Case

NODES, EDGES, WIDTH = 6, 12, 8


def graphs(**extras):
    edges = [torch.randint(NODES, (2, EDGES)) + start for start in (0, NODES)]
    return {"x": torch.randn(2 * NODES, WIDTH), "edge_index": torch.cat(edges, 1)} | extras


def batched():
    return graphs(batch=torch.arange(2).repeat_interleave(NODES))


def _stack(kind, **options):
    return Case("graph", lambda: kind(WIDTH, WIDTH, num_layers=2, **options), graphs)


GRAPHS = {
    "GCN": _stack(gnn.GCN),
    "GraphSAGE": _stack(gnn.GraphSAGE, aggr="max", jk="lstm"),
    "GIN": _stack(gnn.GIN, norm="batch_norm"),
    "GAT": _stack(gnn.GAT, heads=2, v2=True),
    "PNA": _stack(
        gnn.PNA,
        aggregators=["mean", "min", "max", "std"],
        scalers=["identity", "amplification"],
        deg=torch.tensor([1, 4, 4, 3]),
    ),
    "RGCN": Case(
        "graph",
        lambda: gnn.RGCNConv(WIDTH, WIDTH, num_relations=2, num_bases=2),
        lambda: graphs(edge_type=torch.randint(2, (2 * EDGES,))),
    ),
    "GPS": Case("graph", lambda: gnn.GPSConv(WIDTH, gnn.TransformerConv(WIDTH, WIDTH), heads=2), batched),
    "AttentiveFP": Case(
        "graph",
        lambda: gnn.AttentiveFP(WIDTH, WIDTH, 2, edge_dim=2, num_layers=1, num_timesteps=1),
        lambda: batched() | {"edge_attr": torch.randn(2 * EDGES, 2)},
    ),
    "GraphUNet": Case("graph", lambda: gnn.GraphUNet(WIDTH, WIDTH, 2, depth=1), batched),
}
