"""The schema, YAML files and overrides."""

from ipubench.config.load import as_text, config_files, find_config, load_config
from ipubench.config.schema import Config, flatten, nest

__all__ = ["Config", "as_text", "config_files", "find_config", "flatten", "load_config", "nest"]
