"""Publishers' files and quantised formats, whatever model is in them."""
