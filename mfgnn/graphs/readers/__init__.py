"""Readers of files and converters of graphs in memory. Each returns `RawGraphs`.

A file format is one module with ``accepts(path)``, ``read(path, options)``, the names of the
``OPTIONS`` that it takes and a ``DESCRIPTION`` for error messages. It is listed in
``mfgnn.graphs.loading.READERS``.
"""
