"""Running a target that does not fit, a layer at a time."""
