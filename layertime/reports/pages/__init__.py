"""What is said: each kind of result as a `Document`, and the wording that they share."""
