"""Packs a build into an archive that checks a GPU on a machine with no network or toolchain."""
