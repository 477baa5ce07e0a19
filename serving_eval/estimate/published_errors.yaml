# Written by `python -m benchmarks.speedup_estimate`.
heavy load:
  batch_size: 32
  least: -0.05
  most: 0.63
light load:
  batch_size: 8
  least: -0.11
  most: 0.18
plain step: 0.35
