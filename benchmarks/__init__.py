"""Speed and memory targets. Run each alone on an idle machine: python -m benchmarks.NAME"""
