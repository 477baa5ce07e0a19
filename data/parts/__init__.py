"""Parts of the data of a recipe, each with the split that the whole has."""
