"""`plan`."""

from eagle3_mla.cli.application import new_app

app = new_app()
