"""What a run is doing: the records that a launch keeps, and `status`, which reads them. No torch."""
