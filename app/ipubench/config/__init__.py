"""The config's general sections, YAML files and overrides. Workloads add sections of their own."""

from ipubench.config.dotted import flatten, nest
from ipubench.config.load import as_text, config_files, find_config
from ipubench.config.schema import Config

__all__ = ["Config", "as_text", "config_files", "find_config", "flatten", "nest"]
