"""`forerun serve`."""

import argparse
from functools import partial

from forerun.config import ServerConfig, default_model
from forerun.errors import ModelError
from forerun.runtime.library import models_here
from forerun.server.auth import tenants_of
from forerun.server.origins import allowed_origins
from forerun.server.router import Router
from forerun.server.run import run


def serve(options: argparse.Namespace) -> None:
    listed = [entry.name for entry in models_here()] if options.all else []
    if options.all and "model" not in options:
        if not listed:
            raise ModelError("this machine has no models yet; `forerun pull MODEL` fetches one")
        options.model = default_model() if default_model() in listed else listed[0]
    elif "model" in options:
        listed = [name for name in listed if name != options.model]
    config, tenants = ServerConfig.among(vars(options)), tenants_of(options.api_key)
    origins, new_router = allowed_origins(options.allow_origin), partial(Router, config, options.further_models, listed)
    run(new_router, options.host, options.port, tenants, origins, config.drain_seconds)
