"""Lazy prediction. The client builds the graph, and ``predictor`` runs on the workers."""
