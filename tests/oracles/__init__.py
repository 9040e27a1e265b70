"""Independent truths that the tests and the benchmarks judge the package by."""
