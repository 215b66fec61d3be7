"""Graph neural networks in the mean-field regime.

The public names are those of ``__init__.pyi``. Each is imported on first use, so that importing
the package, and asking the command line for help, take no time.
"""

import os as _os
import sys as _sys

import jaxlib.version as _jaxlib
import lazy_loader

# On a CPU, this jaxlib can return wrong sums where it hands a reduction to YNNPACK (see
# https://github.com/jax-ml/jax/issues/39103). The requirements exclude it, but `pip install -U jax`
# overrides them. XLA reads its flags at JAX's first operation, and from a file unless they start
# with a hyphen.
_FLAG, _FLAGS = "--xla_cpu_experimental_ynn_fusion_type", _os.environ.get("XLA_FLAGS", "").strip()
if _jaxlib.__version__ == "0.10.2" and _FLAG not in _FLAGS and _FLAGS[:1] in ("", "-"):
    _os.environ["XLA_FLAGS"] = f"{_FLAGS} {_FLAG}=-reduce".strip()

# A TPU lacks float64, which then runs on the CPU. JAX reads this variable when it is imported.
if _os.environ.get("JAX_PLATFORMS", "").strip() == "tpu":
    _os.environ["JAX_PLATFORMS"] = "tpu,cpu"
    if "jax" in _sys.modules and _sys.modules["jax"].config.jax_platforms == "tpu":
        _sys.modules["jax"].config.update("jax_platforms", "tpu,cpu")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__version__ = "0.1.0"
