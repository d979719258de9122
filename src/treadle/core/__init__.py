"""The pure core: a run is a journal of events, and everything else is a function of it.

Start with `decide.py`. Nothing here does I/O or reads a clock or a random source.
"""
