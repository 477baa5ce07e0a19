"""`export`, `check` and `push`."""

from eagle3_mla.cli.application import new_app

app = new_app()
