"""The config's general sections, YAML files and overrides. Workloads add sections of their own."""

from ipubench.config.load import as_text, config_files, find_config
from ipubench.config.schema import Config, flatten, nest

__all__ = ["Config", "as_text", "config_files", "find_config", "flatten", "nest"]
