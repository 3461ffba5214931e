"""A class-agnostic network that turns an image and a rough or partial mask, the prompt, into a full mask."""
