"""The schema, YAML files and overrides."""

from ipubench.config.load import find_config, load_config
from ipubench.config.schema import Config, flatten, nest

__all__ = ["Config", "find_config", "flatten", "load_config", "nest"]
