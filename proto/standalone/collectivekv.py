"""Stands in for the package where only the client is installed.

The whole package's `collectivekv` wins wherever it is, since its server needs the stubs of its own release.
"""

import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path

_own = Path(__file__).with_name("collectivekv_client")
_folders = [*(entry for entry in sys.path if Path(entry) != _own), str(_own)]
_specs = (PathFinder.find_spec(__name__, [folder]) for folder in _folders)
_spec = next(spec for spec in _specs if spec and spec.origin and spec.submodule_search_locations)
sys.modules[__name__] = module_from_spec(_spec)
_spec.loader.exec_module(sys.modules[__name__])
