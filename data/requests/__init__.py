"""What a logged request says besides its messages: the model, the switches, and the fields to choose by."""
