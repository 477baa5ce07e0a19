"""From a row's reference to an image to a checked file in the run's folder."""
