"""One command for each published table. docs/benchmarks.md describes them."""
