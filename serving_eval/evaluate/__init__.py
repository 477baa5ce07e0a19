"""`eval-accept`: acceptance length and speedup."""
