"""Models of tokens: of text, of a target given its source, and of images as grids of codes."""
