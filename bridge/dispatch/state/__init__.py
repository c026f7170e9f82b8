"""The Python state of traced code: what it reads besides its arguments, and what it changes."""
