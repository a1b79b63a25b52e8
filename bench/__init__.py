"""The benchmark beside peers; see docs/performance.md."""
