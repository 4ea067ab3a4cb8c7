"""Clusters, their clients and their faults."""
