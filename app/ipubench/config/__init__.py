"""The schema, YAML files and overrides."""

from ipubench.config.schema import Config, flatten, nest

__all__ = ["Config", "flatten", "nest"]
