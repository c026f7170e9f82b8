"""Torchvision's operators. They are registered by name, so torchvision may be imported later or never."""
