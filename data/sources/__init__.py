"""From a path to rows."""
