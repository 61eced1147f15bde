"""PDFs and text files, as the text and the images that a model can take."""
