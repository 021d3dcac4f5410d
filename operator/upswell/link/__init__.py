"""What the operator and the activators say to each other."""
