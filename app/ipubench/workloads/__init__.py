"""What is measured: the workload protocol, the registry, and one folder for each workload."""

from ipubench.workloads.registry import load_config

__all__ = ["load_config"]
