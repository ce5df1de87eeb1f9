"""Imported once by the process that test servers are forked from. It must start no thread, and no gRPC."""

import os

os.environ.setdefault("GRPC_VERBOSITY", "NONE")

import ckv.main
import ckv.serving  # noqa: F401
import ckv_server.app  # noqa: F401
from ckv_models.devices import use_threads
from ckv_server.engine.core import Engine
from ckv_server.engine.options import EngineOptions
from service_harness import small_bundle

use_threads(1)
Engine(small_bundle(), EngineOptions(1 << 20)).warm_up()
