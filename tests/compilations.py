"""Counts what XLA compiles."""

import contextlib

import jax


@contextlib.contextmanager
def compilations():
    """The names of the programs that the block compiles."""
    seen = []

    def listen(event, *_, fun_name=None, **__):
        if event.endswith("backend_compile_duration"):
            seen.append(fun_name)

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield seen
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def has_full_precision(module):
    """Whether a lowered program has matrix products, none of which a GPU would round further."""
    products = [line for line in module.splitlines() if "stablehlo.dot_general" in line]
    return bool(products) and all("HIGHEST" in line for line in products)
