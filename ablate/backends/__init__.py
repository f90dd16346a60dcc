"""A backend turns trials into outcomes."""
