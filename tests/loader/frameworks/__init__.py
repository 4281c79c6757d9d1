import sys
from importlib.util import find_spec

# With the repository on the path, transformers would take its datasets/ folder for the library of that name.
if not getattr(find_spec("datasets"), "origin", None):
    sys.modules["datasets"] = None
