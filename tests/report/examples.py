"""Small node tasks, for tests of the reports that need no training."""

import numpy as np

import mfgnn as mf


def nodes(labels, **options):
    """Unconnected nodes whose only feature is their position."""
    features = np.arange(len(labels), dtype=float)
    return mf.NodeDataset.from_arrays(edges=[(0, 1)], features=features, labels=labels, **options)


def problem_of(data, loss="logistic"):
    return mf.Problem(data, mf.GCN(), 1.0, loss=loss)
