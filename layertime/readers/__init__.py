"""A model's file in, a `NetSpec` out."""
