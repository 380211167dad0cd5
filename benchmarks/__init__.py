"""Speed and memory measurements. Run each as `python -m benchmarks.NAME` on an idle machine."""
