# Written by `python -m benchmarks.speedup_estimate`.
cases: 41
plain step: 0.35
round:
- batch_size: 8
  least: 0.88
  most: 1.18
- batch_size: 32
  least: 0.77
  most: 1.5
