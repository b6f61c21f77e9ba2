"""The measurements behind docs/performance.md. Run each as `python -m benchmarks.NAME`, on a quiet machine."""
