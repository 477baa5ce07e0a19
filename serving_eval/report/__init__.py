"""An evaluation's results as a terminal table, JSON and an HTML page."""
