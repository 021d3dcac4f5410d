"""The operator's end of the link to the activators."""
