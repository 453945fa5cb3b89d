"""Benchmarks of tables: what a large one costs, and what calibration gains."""
