"""Checks and times kvattn on this machine's GPU, and writes a report to attach to a bug.

`make gpu-check` and the GPU bundle both run this package. The bundle goes to machines with nothing
installed, so it may use only the standard library of Python 3.9.
"""
