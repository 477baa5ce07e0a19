"""Whether the files of a model or head are the ones that were written, or published."""
