"""The command line: flags in, calls to the library."""

import os

# By default the idle threads of OpenBLAS spin for 2²⁶ cycles after each product, on cores that XLA
# needs. It reads this exponent when NumPy is imported.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "18")
